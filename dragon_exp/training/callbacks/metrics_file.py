"""Writes metrics.jsonl, which is the run's record, and keeps summary.json current."""

import math
import time
from typing import Any

import numpy as np
from torch import Tensor

from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.rows import Row, append_row, read_rows
from dragon_exp.training.callbacks.base import Order, StepCallback
from dragon_exp.training.module import Experiment

_SUMMARY_SECONDS = 5


def plain_row(module: Experiment) -> Row:
    values = {
        k: v.tolist() if isinstance(v, Tensor | np.generic) else v for k, v in module.row.items()
    }
    return {"step": module.step, **values}


class MetricsFile(StepCallback):
    order = Order.RECORD
    rank_zero_only = True

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.last: Row = {}
        self.best: Row = {}
        self._summarized_at = -math.inf
        self._start = folder.spec().get("fork", {}).get("step", 0)  # the best is after this step
        for row in read_rows(folder.metrics_file):
            self._track(row)

    def on_step_end(self) -> None:
        if self.module.writes_row:
            row = append_row(self.folder.metrics_file, plain_row(self.module))
            self._track(row)
            if "val/loss" in row or time.monotonic() > self._summarized_at + _SUMMARY_SECONDS:
                self.summarize()

    def _track(self, row: Row) -> None:
        self.last |= row
        is_lower = row.get("val/loss", math.inf) < self.best.get("val/loss", math.inf)
        if is_lower and row["step"] > self._start:
            self.best = {k: v for k, v in row.items() if k == "step" or k.startswith("val/")}

    def summarize(self, **more: Any) -> None:
        self.folder.update_summary(step=self.module.step, last=self.last, best=self.best, **more)
        self._summarized_at = time.monotonic()
