"""The strategy that a config names, and what it needs of the model and the task."""

import importlib.util

from torch import nn

from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.models.contracts import Splittable, Staged, Summarizing
from dragon_exp.parallel import config as kinds
from dragon_exp.parallel.base import Strategy
from dragon_exp.parallel.ddp import DdpStrategy
from dragon_exp.parallel.deepspeed.pipeline import DeepSpeedPipelineStrategy
from dragon_exp.parallel.deepspeed.zero import ZeroStrategy
from dragon_exp.parallel.fsdp import FsdpStrategy
from dragon_exp.config.layout import Layout, check_split
from dragon_exp.parallel.pipeline.torch_engine import TorchPipelineStrategy
from dragon_exp.parallel.ranks import Ranks
from dragon_exp.parallel.tensor import TensorDdpStrategy, TensorFsdpStrategy, TensorStrategy
from dragon_exp.step.contracts import PipelineTask, Task

_STRATEGIES: dict[str, type[Strategy]] = {
    "single": Strategy,
    "ddp": DdpStrategy,
    "fsdp": FsdpStrategy,
    "hsdp": FsdpStrategy,
    "deepspeed_zero": ZeroStrategy,
    "deepspeed_pipeline": DeepSpeedPipelineStrategy,
    "gpipe": TorchPipelineStrategy,
    "interleaved": TorchPipelineStrategy,
    "tensor": TensorStrategy,
    "hybrid": TensorFsdpStrategy,
}


def build_strategy(config: Config, layout: Layout, ranks: Ranks) -> Strategy:
    if getattr(config.parallel, "data_parallel", None) == "ddp":
        return TensorDdpStrategy(config, layout, ranks)
    return _STRATEGIES[layout.name](config, layout, ranks)


def check_installed(layout: Layout) -> None:
    if layout.name.startswith("deepspeed") and importlib.util.find_spec("deepspeed") is None:
        raise UsageError(
            f"parallel={layout.name} needs DeepSpeed, which is not installed. "
            "Use parallel=fsdp or ddp."
        )


def check_support(config: Config, layout: Layout, model: nn.Module, task: Task) -> None:
    """Refuse a layout that this model or task does not offer enough for."""
    parallel = config.parallel

    def require(holds: object, need: str) -> None:
        if not holds:
            raise UsageError(f"parallel={layout.name} needs {need}. Use parallel=fsdp or ddp.")

    if isinstance(parallel, kinds.PipelineConfig):
        count = layout.stages * layout.virtual
        layers = len(model.stages()) - 2 if isinstance(model, Staged) else 0
        require(layers >= count, f"a model that offers stages(), with at least {count} layers")
        require(isinstance(task, PipelineTask), "a task that offers inputs() and score()")
        if not parallel.cache_summaries and layout.virtual == 1:
            raise UsageError(
                f"parallel.cache_summaries has no effect under parallel={layout.name}, where a "
                "rank gets each summary once anyway. Remove it, or use parallel=interleaved."
            )
        if not parallel.cache_summaries and not isinstance(model, Summarizing):
            raise UsageError(
                "parallel.cache_summaries has no effect on a model without summaries. Remove it, "
                "or set model.residual=block_attention."
            )
    if isinstance(parallel, kinds.TensorConfig):
        require(isinstance(model, Splittable), "a model that offers split_axes() and share")
        assert isinstance(model, Splittable)
        check_split(parallel, layout.tensor, len(model.share.heads), len(model.share.neurons))
    if config.memory.recompute_every and not isinstance(model, Staged):
        raise UsageError("memory.recompute_every needs a model that offers stages(). Set it to 0.")
