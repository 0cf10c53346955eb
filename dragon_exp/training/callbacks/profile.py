"""A trace of a few steps, for ui.perfetto.dev."""

from typing import Any

import torch

from dragon_exp.runs.console import log
from dragon_exp.training.callbacks.base import Order, StepCallback

WARM_UP = 3


class Profile(StepCallback):
    order = Order.CONTROL

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._seen = 0
        self._profiler: torch.profiler.profile | None = None

    def on_train_batch_start(self, *_: Any) -> None:
        if self._seen == WARM_UP:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()
        self._seen += 1

    def on_train_batch_end(self, *_: Any) -> None:
        if self._seen == WARM_UP + self.steps:
            self._write()

    def on_fit_end(self, *_: Any) -> None:
        self._write()
        if self._seen <= WARM_UP:
            log.warning(f"No trace was written: it starts after {WARM_UP} steps of warm-up.")

    def _write(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.stop()
        file = self.module.folder.path / f"trace-rank{self.strategy.global_rank}.json"
        profiler.export_chrome_trace(str(file))
        key = "self_cpu_time_total"
        if self.strategy.root_device.type == "cuda":
            key = "self_device_time_total"
        log.debug(profiler.key_averages().table(sort_by=key, row_limit=25))
        log.info(f"Wrote {file}; train.log has the slowest operators.")
