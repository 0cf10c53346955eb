"""When the micro-batch size is chosen by probing, and what to advise when memory runs out."""

from dragon_exp.config.custom import Custom
from dragon_exp.config.layout import Layout, offloaded
from dragon_exp.config.schema import Config


def is_autotuned(config: Config) -> bool:
    """Whether probes choose the micro-batch. A pipeline's is chosen to fill its stages."""
    micro, budget = config.data.micro_batch_size, config.memory.budget_mb
    is_free = micro is None and not config.parallel.is_pipeline
    return micro == "auto" or (is_free and budget is not None)


def micro_batch_sizes(config: Config, layout: Layout) -> list[int]:
    """The sizes that the run may take, from the smallest."""
    most = layout.micro_batch_size
    if not is_autotuned(config):
        return [most]
    return [size for size in range(1, most + 1) if most % size == 0]


def memory_advice(config: Config, layout: Layout) -> str:
    """The overrides that would take less memory on each rank, the cheapest first."""
    memory, model, tips = config.memory, config.model, []
    if layout.micro_batch_size > 1:
        is_fixed = not is_autotuned(config) and layout.stages == 1
        tips.append(f"data.micro_batch_size={'auto' if is_fixed else 1}")
    if model.executor in ("dense", "recurrent"):
        tips.append("model.executor=auto")
    if memory.recompute_every > 1 or not (memory.recompute_every or memory.lean):
        is_lean = model.neuron_shape() and not memory.recompute_every
        tips.append("memory.lean=true" if is_lean else "memory.recompute_every=1")
    if layout.accelerator == "cuda":
        if layout.precision == "fp32":
            tips.append("trainer.precision=bf16")
        if config.parallel.can_capture and config.trainer.capture and memory.offload == "none":
            tips.append("trainer.capture=false")
        part = config.parallel.offloadable[-1]
        is_refused = part == "activations" and config.trainer.compile is True
        if part not in offloaded(config) and not is_refused:
            tips.append(f"memory.offload={'all' if offloaded(config) else part}")
        sharded = "tensor" if model.neuron_shape() else "fsdp"
        is_replicated = not config.parallel.shards_weights
        tips.append(f"parallel={sharded} on several GPUs" if is_replicated else "more GPUs")
    if memory.budget_mb is not None:
        tips.append("a higher memory.budget_mb")
    last = "a lower data.seq_len" if config.data.seq_len else "a smaller model"
    return f"Try {', '.join(tips)}{' or ' if tips else ''}{last}. The plan command estimates each."


def weights_mb(config: Config, layout: Layout, parameters: int) -> float:
    """A lower bound on a rank's device memory for weights, gradients and optimizer state."""
    is_unknown = isinstance(config.model, Custom) or config.model.is_from_library
    if is_unknown or "optimizer" in offloaded(config):
        return 0.0  # unknown: a user's tensors may be frozen or narrow
    copies = 1
    if not any(group.freezes for group in config.groups.values()):
        copies += 1 + config.optimizer.state_copies
    sharers = layout.world if config.parallel.shards_weights else 1
    return 4 * parameters * copies / sharers / 2**20


def weights_advice(config: Config, layout: Layout) -> str:
    """The overrides to try when the weights alone do not fit."""
    tips = ["a smaller model"]
    if layout.accelerator == "cuda":
        is_replicated = not config.parallel.shards_weights
        tips.append("parallel=fsdp on several GPUs" if is_replicated else "more GPUs")
        if "parameters" in set(config.parallel.offloadable) - offloaded(config):
            tips.append("memory.offload=parameters")
    if config.memory.budget_mb is not None:
        tips.append("a higher memory.budget_mb")
    return f"Try {' or '.join(tips)}. The plan command estimates each."
