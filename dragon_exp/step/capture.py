"""Decides whether the step is captured as a CUDA graph, and captures it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from dragon_exp.config.custom import custom_nodes
from dragon_exp.config.layout import Layout, offloaded
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.hardware.graphs import GraphedFunction
from dragon_exp.step.gradients import MicroBatch, StepResult
from dragon_exp.step.program import TrainingProgram

STEP_HOOKS = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)


def has_hook(callback: Callback, name: str) -> bool:
    """Whether the callback's class overrides a hook, or a `LambdaCallback` was given it."""
    return getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)


def uses_program(config: Config, layout: Layout, callbacks: Sequence[Callback]) -> bool:
    """Resolve `trainer.capture`. `true` is refused if a replay would differ from the step."""
    obstacle = None
    if not config.parallel.can_capture:
        obstacle = f"parallel={layout.name} directs each step from the host"
    elif (layout.accelerator, layout.backend) == ("cuda", "gloo") and layout.name != "single":
        obstacle = "parallel.backend=gloo sends its messages through the host"
    elif layout.precision == "fp16":
        obstacle = "fp16 looks for an overflow in each step"
    elif offloaded(config):
        obstacle = f"memory.offload={config.memory.offload} allocates on the host in each step"
    elif hooks := [name for name in STEP_HOOKS for each in callbacks if has_hook(each, name)]:
        obstacle = f"a callback has {hooks[0]}"
    if config.trainer.capture is True and obstacle:
        raise UsageError(f"trainer.capture=true cannot work, since {obstacle}. Set it to auto.")
    if config.trainer.capture != "auto":
        return config.trainer.capture
    # Users' code may branch on values or change shapes, which only they can know.
    outside_step = ("callbacks.", "logger", "schedule", "groups.")
    own_code = any(not key.startswith(outside_step) for key, _ in custom_nodes(config))
    own_code |= config.model.is_from_library
    return layout.accelerator == "cuda" and not obstacle and not own_code


class StepProgram(TrainingProgram):
    """A `TrainingProgram` that records the Trainer's step, with accumulation and clipping."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        step: Callable[[Sequence[MicroBatch]], StepResult],
        example: Sequence[MicroBatch],
    ) -> None:
        super().__init__(model, optimizer, NotImplemented, example)
        self._take_step = step

    def run_step(self, inputs: Any) -> Tensor:
        self._outcome = self._take_step(inputs)
        return self._outcome.totals[0]

    def drop_graph(self) -> None:
        """Unlike `reset`, this does not wait for a device that may be stuck in a collective."""
        self._run = GraphedFunction(self.device, free_cache=True)

    def take_step(self, batches: Sequence[MicroBatch]) -> StepResult:
        self.upload(batches)
        self.replay()
        # The next replay overwrites these, and the host reads them only now and then.
        return self._outcome._replace(totals=self._outcome.totals.clone())
