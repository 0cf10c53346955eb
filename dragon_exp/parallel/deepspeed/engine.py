"""Import and start DeepSpeed. We keep control of the process group, batches and clipping."""

import io
import logging
import os
import sys
import warnings
from contextlib import redirect_stdout
from types import ModuleType
from typing import Any

import torch
from torch import nn

from dragon_exp.config.layout import Layout
from dragon_exp.parallel.ranks import Ranks


def import_deepspeed(layout: Layout, ranks: Ranks) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = layout.accelerator
    # DeepSpeed takes LOCAL_RANK for the index of its GPU.
    os.environ |= {
        "LOCAL_RANK": str(ranks.device.index or 0),
        "RANK": str(ranks.rank),
        "WORLD_SIZE": str(ranks.world),
    }
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # It calls collectives by their older names, about which a user can do nothing.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Otherwise a CPU run first compiles a shared-memory collective, for about a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(layout.backend, auto_mpi_discovery=False, verbose=False)
    return deepspeed


def start_engine(
    deepspeed: ModuleType,
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    layout: Layout,
    batch_size: int,
    **more: Any,
) -> Any:
    settings = {
        "train_batch_size": batch_size,
        "train_micro_batch_size_per_gpu": layout.micro_batch_size,
        # DeepSpeed clips by default, and in a pipeline takes the norm of the first stage only.
        "gradient_clipping": 0.0,
        "steps_per_print": sys.maxsize,
        "zero_allow_untested_optimizer": True,
    }
    with redirect_stdout(io.StringIO()):
        return deepspeed.initialize(model=module, optimizer=optimizer, config=settings | more)[0]
