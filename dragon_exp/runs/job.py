"""One launch of a run: the input of its ranks, and its result."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.runs.checkpoints import Checkpoint
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import StoredModel


@dataclass(frozen=True)
class Job:
    config: Config  # checked and resolved
    layout: Layout
    folder: RunFolder
    weights: StoredModel | None  # to start from: those of `checkpoint` or of run.init_from
    checkpoint: Checkpoint | None  # the run's own or, until a fork has one, its parent's
    fingerprint: str  # of the data
    deadline: float  # the `time.time()` at which trainer.max_time runs out

    @property
    def starts_fork(self) -> bool:
        return bool(self.checkpoint and self.checkpoint.path.parent != self.folder.checkpoints)


@dataclass(frozen=True)
class Result:
    """A run's folder and its summary.json."""

    dir: Path
    status: str
    stop_reason: str | None
    step: int
    last: dict[str, Any]  # each metric's last value
    best: dict[str, Any]  # the validation with the lowest loss, and its step

    @classmethod
    def of(cls, folder: RunFolder) -> "Result":
        summary = folder.summary()
        keys = ("status", "stop_reason", "step", "last", "best")
        return cls(folder.path, *(summary[key] for key in keys))

    @property
    def exit_code(self) -> int:
        number = signal.Signals.__members__.get(self.stop_reason or "")
        return 128 + number if number else int(self.status == "failed")
