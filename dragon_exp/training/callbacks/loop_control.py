"""Decides, the same on every rank, when to validate and when to stop."""

import signal
import time
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from dragon_exp.lightning_internals import (
    end_epoch_now,
    end_epochs_only_if,
    resume_at,
    validate_now,
)
from dragon_exp.signals import Signals
from dragon_exp.training.callbacks.base import StepCallback
from dragon_exp.training.module import Stop


class LoopControl(StepCallback, Checkpoint):
    """Calls the other callbacks' `on_step_end`, after a step's update, validation and epoch end.

    Lightning calls each hook of a `Checkpoint` last. It is told to validate after every batch, and
    `limit_val_batches` switches that off. Its sanity check is step 0's validation.
    """

    state_key = "LoopControl"

    def __init__(self, others: Sequence[StepCallback], signals: Signals, deadline: float) -> None:
        self.others, self.signals, self.deadline = others, signals, deadline
        self.callback_stopped = False  # a user's callback set trainer.should_stop
        self._epoch_ended_at = 0  # the step of the last `on_train_epoch_end`
        self._awaits_epoch_end = False
        self._stop_is_requested = False  # on this rank, before a step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        module = self.module
        self.first_step = module.step
        epoch = module.epochs.at(max(0, module.step - module.owes_validation))
        resume_at(trainer, module.step, epoch, module.step - module.epochs.steps(epoch).start)
        end_epochs_only_if(trainer, self._close_epoch)

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        module = self.module
        trainer.num_sanity_val_steps = 0
        if not module.owes_validation:
            self._stop_if_done()
        elif module.step == 0:
            trainer.num_sanity_val_steps = float("inf")
        self._stop_after_next_step(trainer)

    def on_sanity_check_start(self, trainer: Trainer, *_: Any) -> None:
        self._ask_for_validation(trainer)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._stop_after_next_step(trainer)
        trainer.limit_val_batches = 0
        if trainer.progress_bar_callback and trainer.fit_loop.restarting:  # it needs its total
            trainer.progress_bar_callback.on_train_epoch_start(trainer, self.module)
        if self.module.owes_validation:  # an interruption came before it, or cut it short
            self._ask_for_validation(trainer)
            validate_now(trainer)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        self._stop_after_next_step(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        module = self.module
        self._sync_requests(trainer)
        is_last = self.callback_stopped or module.step >= module.config.trainer.max_steps
        module.owes_validation = self._is_periodic or is_last
        if module.owes_validation and module.stop is None:
            self._ask_for_validation(trainer)
        else:
            self._after_validation(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._sync_requests(trainer)
        if self.module.has_read_validation:
            self.module.finish_validation()
        elif self.module.stop:
            trainer.sanity_checking = True  # Lightning's mark of a validation that does not count

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not self.module.owes_validation:
            self._sync_requests(trainer)
        self._after_validation(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self._awaits_epoch_end:
            return
        module, self._awaits_epoch_end = self.module, False
        self._epoch_ended_at = module.step
        module.show_metrics_to_schedule()
        self._sync_requests(trainer)
        module.owes_validation = self.callback_stopped and "val/loss" not in module.row
        if module.owes_validation and module.stop is None:
            self._ask_for_validation(trainer)
            validate_now(trainer)
        else:
            self._end_step(trainer)

    @property
    def _is_periodic(self) -> bool:
        every = self.module.config.trainer.val_every
        return bool(every and self.module.step % every == 0) or self.module.schedule_reads_metrics

    def _stop_after_next_step(self, trainer: Trainer) -> None:
        """Put off a callback's stop until after a step, where the run can validate and save."""
        self._stop_is_requested |= trainer.should_stop
        trainer.should_stop = self.module.stop is not None

    def _sync_requests(self, trainer: Trainer) -> None:
        module = self.module
        # Take one step however short trainer.max_time is, so that a chain of jobs makes progress.
        is_late = time.time() >= self.deadline and module.step > self.first_step
        by_callback = trainer.should_stop or self._stop_is_requested
        requests = [self.signals.received, is_late, by_callback, module.asks_for_row]
        received, late, stops, row = self.strategy.ranks.all_max([int(each) for each in requests])
        self.callback_stopped |= bool(stops)
        module.owes_row = bool(row)
        if module.stop is None and (received or late):
            reason = signal.Signals(received).name if received else "max_time"
            module.stop = Stop("stopped", reason)

    def _stop_if_done(self) -> None:
        module, config = self.module, self.module.config.trainer
        if module.step >= config.max_steps:
            module.stop = Stop("finished", "max_steps")
        elif self.callback_stopped:
            module.stop = Stop("finished", "callback")
        elif module.stop is None and config.stop_at is not None and module.step >= config.stop_at:
            module.stop = Stop("stopped", "stop_at")

    def _ask_for_validation(self, trainer: Trainer) -> None:
        self.module.fetch_step_metrics()
        for callback in self.others:
            callback.before_validation()
        trainer.limit_val_batches = 1.0

    def _after_validation(self, trainer: Trainer) -> None:
        """End the step, unless `on_train_epoch_end` is due: its effects must be saved too."""
        module = self.module
        if module.step:  # Lightning must still see a validation set when training starts
            trainer.limit_val_batches = 0
        is_due = (module.ends_epoch or self.callback_stopped) and module.step > self._epoch_ended_at
        if is_due and not module.owes_validation:
            self._awaits_epoch_end, trainer.should_stop = True, False
            end_epoch_now(trainer)
        else:
            self._end_step(trainer)

    def _close_epoch(self) -> bool:
        """Whether the epoch has ended, and was not just interrupted. If so, log its metrics."""
        module, stop = self.module, self.module.stop
        is_finished = stop is not None and stop.status == "finished"
        has_ended = self._awaits_epoch_end or (is_finished and module.step > self._epoch_ended_at)
        if has_ended:
            module.finish_epoch()
        return has_ended

    def _end_step(self, trainer: Trainer) -> None:
        module = self.module
        if not module.owes_validation:
            self._stop_if_done()
        if module.writes_row or module.stop:
            module.fetch_step_metrics()
        for callback in self.others:
            callback.on_step_end()
        module.start_row()
        trainer.should_stop = module.stop is not None

    def state_dict(self) -> dict[str, Any]:
        # If trainer.max_steps is raised, a stop at the extra last validation no longer counts.
        stands = self.module.owes_validation or self._is_periodic
        return {"stopped": self.callback_stopped and stands, "epoch_ended_at": self._epoch_ended_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.callback_stopped = state_dict["stopped"]
        self._epoch_ended_at = state_dict["epoch_ended_at"]
