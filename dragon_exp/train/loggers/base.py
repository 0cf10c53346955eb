"""Hands each row, sample and piece of media to the run's logger."""

import time
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from dragon_exp.lightning_internals import set_logged_step
from dragon_exp.tasks.lm.samples import Samples
from dragon_exp.train.callbacks.base import StepCallback
from dragon_exp.train.callbacks.metrics_file import plain_row
from dragon_exp.train.loggers.tensorboard import TensorBoardCopy
from dragon_exp.train.loggers.wandb_logger import WandbLogger

RunLogger = WandbLogger | TensorBoardCopy
_LONGEST_WAIT_SECONDS = 0.2


class CopyRows(StepCallback):
    def __init__(self, logger: RunLogger, samplers: Sequence[Samples]) -> None:
        self.logger, self.samplers = logger, samplers
        self._logged_at = 0.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.logger.current_step = lambda: self.module.step
        set_logged_step(trainer, self.module.step)

    def on_train_batch_end(self, *_: Any) -> None:
        # Before a row the host is about to wait for the device, so it has time.
        if self.module.writes_row or time.monotonic() > self._logged_at + _LONGEST_WAIT_SECONDS:
            self.logger.flush()

    def on_validation_start(self, *_: Any) -> None:
        self.logger.flush()

    def on_step_end(self) -> None:
        module = self.module
        latest = [sampler.latest for sampler in self.samplers if sampler.latest]
        samples = [sample for sample in latest if sample["step"] == module.step]
        if module.writes_row or samples or module.media:
            row = plain_row(module) if module.writes_row else {}
            self.logger.log_step(module.step, row, samples, module.media)
            self._logged_at = time.monotonic()
