"""A model and a task as one module, which is what a layout wraps."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.hardware.devices import autocast
from dragon_exp.models.contracts import Keyed
from dragon_exp.step.contracts import Loss, Number, PipelineTask, Task
from dragon_exp.step.gradients import OWN_COUNT, MicroBatch, Sums
from dragon_exp.step.recompute import run_stages

Function = TypeVar("Function", bound=Callable[..., Any])


def build_task(config: Config, dataset: Dataset) -> Task:
    """A task must be quick to build, since the checks before a launch build one too."""
    return cast(Task, config.task.load()(config, dataset))


class ModelCall:
    """Work on the model that goes through a layout's wrappers in place of a batch."""

    def __init__(self, work: Callable[[nn.Module], Any]) -> None:
        self.work = work
        self.result: Any = None


class Objective(nn.Module):
    """One call is one pass, however the task uses the model: DDP, FSDP and ZeRO rely on that."""

    task: Task

    def __init__(
        self, model: nn.Module, task: Task, device: torch.device, precision: str, compile: bool
    ) -> None:
        super().__init__()
        self.model, self.device, self.precision = model, device, precision
        # Not a submodule: a task's own tensors are no part of what is trained and sharded.
        vars(self)["task"] = task.to(device) if isinstance(task, nn.Module) else task
        self._keyed = isinstance(model, Keyed)
        self._loss = _compiled(task.loss) if compile else task.loss
        self._run_stages = _compiled(run_stages) if compile else run_stages

    def forward(self, data: Any, keys: Tensor | None = None) -> tuple[Any, ...]:
        """The fields of `Sums`, in a plain tuple, which every wrapper can look into."""
        self._set_keys(keys)
        with autocast(self.device, self.precision):
            if isinstance(data, ModelCall):
                data.result = data.work(self.model)
                return ()
            return tuple(self._sums(self._loss(self.model, data)))

    def run_span(self, span: range, x: Tensor | None, batch: MicroBatch, every: int) -> Tensor:
        """A pipeline's share of a pass. The first span has no x."""
        inputs = cast(PipelineTask, self.task).inputs(batch.data)
        self._set_keys(batch.keys)
        with autocast(self.device, self.precision):
            return self._run_stages(self.model, span, inputs if x is None else x, inputs, every)

    def score(self, outputs: Tensor, batch: MicroBatch) -> Sums:
        with autocast(self.device, self.precision):
            return self._sums(cast(PipelineTask, self.task).score(outputs, batch.data))

    def _set_keys(self, keys: Tensor | None) -> None:
        if self._keyed:
            cast(Keyed, self.model).row_keys = keys

    def _sums(self, loss: Loss) -> Sums:
        if not isinstance(loss, tuple) or len(loss) not in (2, 3) or loss[0].ndim:
            raise TypeError("A task's loss must return (loss_sum, count), where both are scalars.")
        metrics = {}
        for name, value in loss[2].items() if len(loss) == 3 else ():
            if isinstance(value, tuple):
                metrics[name], metrics[name + OWN_COUNT] = map(self._scalar, value)
            else:
                metrics[name] = self._scalar(value)
        return Sums(loss[0], self._scalar(loss[1]), metrics)

    def _scalar(self, value: Number) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach()
        return torch.full((), float(value), device=self.device)


def _compiled(function: Function) -> Function:
    return cast(Function, torch.compile(function))
