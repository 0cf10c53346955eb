"""What a run asks of a logger, and the callback that hands it each step."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from dragon_exp.config.schema import Config
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.media import Media
from dragon_exp.runs.rows import Row, read_rows
from dragon_exp.training.callbacks.base import Order, StepCallback
from dragon_exp.training.callbacks.metrics_file import plain_row

_LONGEST_WAIT_SECONDS = 0.2


class RunLogger(ABC):
    """A logger on rank 0 that gets each step once, however often the run is resumed."""

    current_step: Callable[[], int]

    @property
    def for_callbacks(self) -> Logger:
        """What callbacks find as `trainer.logger`, once this is open."""
        assert isinstance(self, Logger)
        return self

    @abstractmethod
    def open(self) -> None:
        """Start, and log the rows of metrics.jsonl that earlier launches did not."""

    @abstractmethod
    def log_step(
        self,
        step: int,
        row: Mapping[str, Any],
        samples: Sequence[Row],
        media: Mapping[str, Media] | None = None,
    ) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Send any steps that `log_step` has buffered. Called when the host has time to spare."""

    @abstractmethod
    def close(self, summary: Mapping[str, Any]) -> None: ...


def build_logger(config: Config, folder: RunFolder) -> RunLogger | None:
    return config.logger.load()(config, folder) if config.logger.implementation else None


def steps_after(logged: int, folder: RunFolder) -> list[tuple[int, Row, list[Row]]]:
    """Each step after `logged` that the run's folder records, with its row and its samples."""
    rows = {row["step"]: row for row in read_rows(folder.metrics_file)}
    samples = defaultdict(list)
    for sample in read_rows(folder.samples_file):
        samples[sample["step"]].append(sample)
    steps = sorted(step for step in {*rows, *samples} if step > logged)
    return [(step, rows.get(step, {}), samples[step]) for step in steps]


class LogSteps(StepCallback):
    order = Order.LOG

    def __init__(self, logger: RunLogger) -> None:
        self.logger = logger
        self._logged_at = 0.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.logger.current_step = lambda: self.module.step

    def on_train_batch_end(self, *_: Any) -> None:
        # A step that writes a row waits for the device anyway, so flushing now costs no time.
        if self.module.writes_row or time.monotonic() > self._logged_at + _LONGEST_WAIT_SECONDS:
            self.logger.flush()

    def on_validation_start(self, *_: Any) -> None:
        self.logger.flush()

    def on_step_end(self) -> None:
        module, samples = self.module, self.module.samples
        if module.writes_row or samples or module.media:
            row = plain_row(module) if module.writes_row else {}
            self.logger.log_step(module.step, row, samples, module.media)
            self._logged_at = time.monotonic()
