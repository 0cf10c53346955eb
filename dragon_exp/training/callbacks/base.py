"""Lightning's callback, typed for our module and with two more hooks."""

from enum import IntEnum
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from dragon_exp.data.contracts import Dataset
from dragon_exp.parallel.base import Strategy
from dragon_exp.training.module import Experiment


class Order(IntEnum):
    """When a callback acts at the end of a step. A row is complete before it is written."""

    EVALUATE = -1  # adds validation metrics, which may end the run
    CONTROL = 0  # may end the run
    MEASURE = 1  # adds metrics to the row
    RECORD = 2  # writes the row
    SAVE = 3  # writes the checkpoint
    SHOW = 4  # makes samples and pictures, which a stopping run can do without
    LOG = 5  # sends all of that to the logger


class StepCallback(Callback):
    """A subclass with a `state_dict` must set `state_key`, so that renaming it breaks no resume."""

    order = Order.MEASURE
    rank_zero_only = False
    module: Experiment
    strategy: Strategy

    def check_before_launch(self, model: nn.Module, dataset: Dataset) -> None:
        """Raise `UsageError` if the callback cannot work with this model or data."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.module, self.strategy = cast(Experiment, pl_module), cast(Strategy, trainer.strategy)

    def before_validation(self) -> None:
        """Called ahead of every callback's `on_validation_start`."""

    def on_step_end(self) -> None:
        """Called after each update, its validation and its epoch's end; and for step 0."""

    def is_due(self, every: int | None) -> bool:
        """Whether to do slow work now: every `every` steps, and at an end that is not urgent.

        A signal and trainer.max_time are urgent.
        """
        step, stop = self.module.step, self.module.stop
        if stop:
            return stop.status == "finished" or stop.reason == "stop_at"
        return bool(every and step and step % every == 0)
