"""What the `memory` keys and `data.micro_batch_size=auto` mean beside the others."""

from typing import TYPE_CHECKING

from dragon_exp.data.config import DragonConfig, SizedModel, TextConfig
from dragon_exp.errors import UsageError
from dragon_exp.optim.config import AdamWConfig, MuonConfig
from dragon_exp.parallel import config as kinds

if TYPE_CHECKING:
    from dragon_exp.config.schema import Config
    from dragon_exp.config.layout import Layout


def offloadable(parallel: kinds.ParallelConfig) -> list[str]:
    """What this layout can keep on the host, from the least to the most."""
    if isinstance(parallel, kinds.ZeroConfig):
        return ["activations", "optimizer", *["parameters"] * (parallel.zero_stage == 3)]
    if isinstance(parallel, kinds.FsdpConfig) and getattr(parallel, "data_parallel", "") != "ddp":
        return ["activations", "parameters"]
    return ["activations"]


def offloaded(config: "Config") -> set[str]:
    """Which of `activations`, `optimizer` and `parameters` are kept on the host."""
    asked: str = config.memory.offload
    parts = set(offloadable(config.parallel)) if asked == "all" else {asked} - {"none"}
    return parts | {"optimizer"} if "parameters" in parts else parts


def check_offload(config: "Config", accelerator: str) -> None:
    asked, possible = config.memory.offload, offloadable(config.parallel)
    if asked == "none":
        return
    if asked not in (*possible, "all"):
        where = "fsdp, hsdp, hybrid or ZeRO 3" if asked == "parameters" else "deepspeed_zero"
        raise UsageError(
            f"memory.offload={asked} needs parallel={where}. This layout can offload "
            f"{' or '.join(possible)}."
        )
    if config.trainer.compile and "activations" in offloaded(config):
        raise UsageError(
            f"memory.offload={asked} would save no activations, since a compiled pass hands them "
            "over only at its end. Set trainer.compile=false, or use memory.recompute_every=1."
        )
    if accelerator != "cuda":
        raise UsageError(
            f"memory.offload={asked} moves tensors from a CUDA GPU to the host, and this run is "
            f"on {accelerator}. Set memory.offload=none, and try memory.recompute_every=1."
        )


def tunes(config: "Config") -> bool:
    """Whether probes choose the micro-batch. A pipeline's is chosen to fill its stages."""
    micro, budget = config.data.micro_batch_size, config.memory.budget_mb
    is_free = micro is None and not isinstance(config.parallel, kinds.PipelineConfig)
    return micro == "auto" or (is_free and budget is not None)


def micro_batch_sizes(config: "Config", layout: "Layout") -> list[int]:
    """The sizes that the run may take, from the smallest."""
    most = layout.micro_batch_size
    return [size for size in range(1, most + 1) if most % size == 0] if tunes(config) else [most]


def advice(config: "Config", layout: "Layout") -> str:
    """The overrides that would take less memory on each rank, the cheapest first."""
    memory, model, tips = config.memory, config.model, []
    if layout.micro_batch_size > 1:
        is_fixed = not tunes(config) and layout.stages == 1
        tips.append(f"data.micro_batch_size={'auto' if is_fixed else 1}")
    if isinstance(model, DragonConfig) and model.executor in ("dense", "recurrent"):
        tips.append("model.executor=auto")
    if memory.recompute_every > 1 or not (memory.recompute_every or memory.lean):
        is_lean = isinstance(model, DragonConfig) and not memory.recompute_every
        tips.append("memory.lean=true" if is_lean else "memory.recompute_every=1")
    if layout.accelerator == "cuda":
        if layout.precision == "fp32":
            tips.append("trainer.precision=bf16")
        is_captured = layout.stages == 1 and layout.name != "deepspeed_zero"
        if is_captured and config.trainer.capture and memory.offload == "none":
            tips.append("trainer.capture=false")
        part = offloadable(config.parallel)[-1]
        if part not in offloaded(config) and not (part == "activations" and config.trainer.compile):
            tips.append(f"memory.offload={'all' if offloaded(config) else part}")
        sharded = "tensor" if isinstance(model, DragonConfig) else "fsdp"
        is_whole = layout.name in ("single", "ddp")
        tips.append(f"parallel={sharded} on several GPUs" if is_whole else "more GPUs")
    if memory.budget_mb is not None:
        tips.append("a higher memory.budget_mb")
    last = "a lower data.seq_len" if isinstance(config.data, TextConfig) else "a smaller model"
    return f"Try {', '.join(tips)}{' or ' if tips else ''}{last}. The plan command estimates each."


def weights_mb(config: "Config", layout: "Layout", parameters: int) -> float:
    """The least that a rank keeps on its device for weights, gradients and optimizer state."""
    if not isinstance(config.model, SizedModel) or "optimizer" in offloaded(config):
        return 0.0  # unknown: a user's tensors may be frozen or narrow
    copies, optimizer = 1, config.optimizer
    if not any(group.freezes for group in config.groups.values()):
        copies += 1 + isinstance(optimizer, AdamWConfig) * (2 - isinstance(optimizer, MuonConfig))
    sharers = 1 if layout.name in ("single", "ddp") else layout.world
    return 4 * parameters * copies / sharers / 2**20


def weights_advice(config: "Config", layout: "Layout") -> str:
    """As `advice`, where the rows in a pass are not what fills the memory."""
    tips = ["a smaller model"]
    if layout.accelerator == "cuda":
        is_whole = layout.name in ("single", "ddp")
        tips.append("parallel=fsdp on several GPUs" if is_whole else "more GPUs")
        if "parameters" in set(offloadable(config.parallel)) - offloaded(config):
            tips.append("memory.offload=parameters")
    if config.memory.budget_mb is not None:
        tips.append("a higher memory.budget_mb")
    return f"Try {' or '.join(tips)}. The plan command estimates each."
