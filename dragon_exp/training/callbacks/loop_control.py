"""Decides, the same on every rank, when to validate and when to stop."""

import signal
import time
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer

from dragon_exp.signals import Signals
from dragon_exp.training.callbacks.base import StepCallback
from dragon_exp.training.module import Stop


class LoopControl(StepCallback):
    """Comes last among the callbacks, and calls the others' `on_step_end`.

    Lightning is told to validate after every batch, and `limit_val_batches` switches that off. Its
    sanity check runs step 0's validation, or one that an interruption cut short.
    """

    def __init__(self, others: Sequence[StepCallback], signals: Signals, deadline: float) -> None:
        self.others, self.signals, self.deadline = others, signals, deadline
        self.callback_stopped = False  # a user's callback set trainer.should_stop

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        self.first_step = self.module.step
        trainer.num_sanity_val_steps = float("inf") if self.module.owes_validation else 0
        if not self.module.owes_validation:
            self._stop_if_done()
            trainer.should_stop = self.module.stop is not None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        module, config = self.module, self.module.config.trainer
        self._sync_stop_requests(trainer)
        is_periodic = bool(config.val_every and module.step % config.val_every == 0)
        is_last = self.callback_stopped or module.step >= config.max_steps
        module.owes_validation = is_periodic or is_last
        if module.owes_validation and module.stop is None:
            module.fetch_step_metrics()
            trainer.limit_val_batches = 1.0
        else:
            self._end_step(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._sync_stop_requests(trainer)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        self._sync_stop_requests(trainer)
        self._end_step(trainer)

    def _sync_stop_requests(self, trainer: Trainer) -> None:
        # Take one step however short trainer.max_time is, so that a chain of jobs makes progress.
        is_late = time.time() >= self.deadline and self.module.step > self.first_step
        requests = [self.signals.received, is_late, trainer.should_stop]
        received, late, by_callback = self.strategy.ranks.all_max([int(each) for each in requests])
        self.callback_stopped |= bool(by_callback)
        if self.module.stop is None and (received or late):
            reason = signal.Signals(received).name if received else "max_time"
            self.module.stop = Stop("stopped", reason)

    def _stop_if_done(self) -> None:
        module, config = self.module, self.module.config.trainer
        if module.step >= config.max_steps:
            module.stop = Stop("finished", "max_steps")
        elif self.callback_stopped:
            module.stop = Stop("finished", "callback")
        elif module.stop is None and config.stop_at is not None and module.step >= config.stop_at:
            module.stop = Stop("stopped", "stop_at")

    def _end_step(self, trainer: Trainer) -> None:
        module = self.module
        if not module.owes_validation:
            self._stop_if_done()
        if module.writes_row or module.stop:
            module.fetch_step_metrics()
        for callback in self.others:
            callback.on_step_end()
        module.row, module.media, module.samples = {}, {}, []
        trainer.should_stop = module.stop is not None
        if not trainer.sanity_checking:  # Lightning must still see a validation set when fit starts
            trainer.limit_val_batches = 0
