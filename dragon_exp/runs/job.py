"""One launch of a run: what its ranks are told, and how it ended."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dragon_exp.config.schema import Config
from dragon_exp.config.layout import Layout
from dragon_exp.runs.checkpoints import Checkpoint
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import Stored


@dataclass(frozen=True)
class Job:
    config: Config  # checked, and with everything pinned
    layout: Layout
    folder: RunFolder
    weights: Stored | None  # of `checkpoint` or of run.init_from
    checkpoint: Checkpoint | None
    fingerprint: str
    deadline: float  # by the wall clock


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


@dataclass(frozen=True)
class Outcome:
    """How one job of a sweep, or one stage of a bundle, stands."""

    dir: Path
    status: str  # a summary's, or `waiting` for one that has not started
    stop_reason: str | None = None
    step: int = 0
    last_loss: float | None = None  # in validation
    best_loss: float | None = None
    error: str | None = None
    solved: float | None = None  # the last validation's share, where there are prompts

    @classmethod
    def of(cls, folder: RunFolder, error: str | None = None) -> "Outcome":
        """`error` is a failure that the job's own summary may know nothing of."""
        summary = folder.summary()
        status = "failed" if error else summary.get("status", "waiting")
        reason = "error" if error else summary.get("stop_reason")
        last, best = (summary.get(key, {}).get("val/loss") for key in ("last", "best"))
        error = error or summary.get("error")
        solved = summary.get("last", {}).get("val/solved")
        return cls(folder.path, status, reason, summary.get("step", 0), last, best, error, solved)

    @property
    def signal(self) -> int:
        """The signal that stopped it, or 0."""
        return signal.Signals.__members__.get(self.stop_reason or "", 0)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.dir.name, **vars(self), "dir": str(self.dir)}

    def __str__(self) -> str:
        if self.error:  # a traceback is in the job's log, and its last line says most
            return f"failed: {self.error.splitlines()[-1]}"
        loss = "" if self.best_loss is None else f", best validation loss {self.best_loss:.4f}"
        reason = f" ({self.stop_reason})" if self.status == "stopped" else ""
        return f"{self.status} at step {self.step}{reason}{loss}"
