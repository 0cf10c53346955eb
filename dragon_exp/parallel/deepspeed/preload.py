"""The fork server imports this once, which saves each DeepSpeed rank seconds."""

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # slow: it loads torch's compiler, for ZeRO

_ = deepspeed.ops.__compatible_ops__  # the first read probes the machine
