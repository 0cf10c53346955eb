"""Imported by the fork server, to do once what would cost each DeepSpeed rank seconds."""

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # ZeRO imports this, and it torch's compiler

_ = deepspeed.ops.__compatible_ops__  # the first read probes the machine
