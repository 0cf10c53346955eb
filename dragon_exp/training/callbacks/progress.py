"""A progress bar on a terminal, and plain lines elsewhere. One of Lightning's replaces both."""

import logging
import math
import sys
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from dragon_exp.runs.console import log
from dragon_exp.training.callbacks.base import Order, StepCallback
from dragon_exp.training.time_left import TimeLeft

_LINE_SECONDS = 10


class ProgressReport(StepCallback):
    order = Order.RECORD
    rank_zero_only = True

    def __init__(self) -> None:
        self.bar: Progress | None = None
        self._printed_at = -math.inf
        self._validating_since: float | None = None

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        keys = self.module.config.trainer
        self._time_left = TimeLeft(self.module.step, keys.max_steps, keys.val_every)
        self._has_other_bar = trainer.progress_bar_callback is not None
        if sys.stdout.isatty() and not self._has_other_bar:
            columns = (MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}"))
            self.bar = Progress(*columns, console=Console(), transient=True, refresh_per_second=4)
            total = self.module.config.trainer.max_steps
            self._task = self.bar.add_task("starting", total=total, completed=self.module.step)
            self.bar.start()

    def on_validation_start(self, *_: Any) -> None:
        self._validating_since = time.monotonic()
        if self.bar:
            self.bar.update(self._task, description="validating")

    def on_step_end(self) -> None:
        module, row, now = self.module, self.module.row, time.monotonic()
        if self._validating_since is not None:
            self._time_left.validated(now - self._validating_since)
            self._validating_since = None
        if self.bar:
            self.bar.update(self._task, completed=module.step)
        if not module.writes_row:
            return
        total, parts = module.config.trainer.max_steps, []
        for key, form in (
            ("train/loss", "loss {:.4f}"),
            ("val/loss", "val {:.4f}"),
            *module.config.task.progress_formats,
            ("val/solved", "solved {:.1%}"),
            ("val/accuracy", "accuracy {:.1%}"),
            ("perf/tokens_per_second", "{:,.0f} tokens/s"),
        ):
            if key in row:
                parts.append(form.format(row[key]))
        if (seconds := self._time_left.seconds(module.step, now)) is not None:
            parts.append(f"{timedelta(seconds=round(seconds))} left")
        if self.bar:
            self.bar.update(self._task, description="  ".join(parts))
        shown = "val/loss" in row or (not self.bar and now > self._printed_at + _LINE_SECONDS)
        shown = shown and not self._has_other_bar
        self._printed_at = now if shown else self._printed_at
        line = f"step {module.step:>{len(str(total))}}/{total}  {'  '.join(parts)}"
        log.log(logging.INFO if shown else logging.DEBUG, line)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self.bar:
            self.bar.stop()

    on_exception = teardown
