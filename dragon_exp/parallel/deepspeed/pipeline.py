"""`deepspeed_pipeline`: DeepSpeed's 1F1B engine computes the gradients, but does not update."""

import io
import itertools
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from dragon_exp.parallel.deepspeed.engine import import_deepspeed, start_engine
from dragon_exp.parallel.pipeline.base import PipelineStrategy


class _Stage(nn.Module):
    def __init__(self, run: Callable[[Tensor], Tensor], held: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.run, self.held = run, nn.ParameterList(held)

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x)


class _GradientKeeper(torch.optim.Optimizer):
    """A stand-in optimizer that keeps the gradients, which the engine clears after its step."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {})
        self.kept: dict[Tensor, Tensor | None] = {}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self.kept = {p: p.grad for p in self.param_groups[0]["params"]}

    def restore(self) -> None:
        for parameter, gradient in self.kept.items():
            parameter.grad = gradient
        self.kept = {}


class DeepSpeedPipelineStrategy(PipelineStrategy):
    def distribute(self, model: nn.Module) -> dict[str, nn.Parameter]:
        held, layout = super().distribute(model), self.layout
        deepspeed = import_deepspeed(layout, self.ranks)
        own = _Stage(self._forward, held.values())
        axes = ["data", "pipe"]  # so that the stage is the rank modulo the stages
        topology = deepspeed.runtime.pipe.ProcessTopology(axes, [layout.data, layout.stages])
        with redirect_stdout(io.StringIO()):
            module = deepspeed.pipe.PipelineModule(
                [own if stage == self.stage else nn.Identity() for stage in range(layout.stages)],
                topology=topology,
                partition_method="uniform",
            )
        self._keeper = _GradientKeeper(list(held.values()))
        batch_size = self.config.data.batch_size
        self._engine = start_engine(deepspeed, module, self._keeper, layout, batch_size)
        self._engine.pipeline_enable_backward_allreduce = False  # the base class sums replicas
        return held

    def _forward(self, x: Tensor) -> Tensor:
        # A stage runs its micro-batches in order. The engine divides the loss by their number.
        scale = self._scale * self.micro_batches
        return self.forward_span(self.stage, x, next(self._order), scale)

    def run_schedule(self, scale: float) -> None:
        self._scale, self._order = scale, itertools.count()
        nothing = torch.zeros(1, dtype=torch.long, device=self.root_device)
        self._engine.train_batch(itertools.repeat((nothing, nothing)))
        self._keeper.restore()

    def close(self) -> None:
        self._engine.destroy()
        super().close()
