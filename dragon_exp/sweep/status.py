"""The status of one job of a sweep, or of one stage of a bundle."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dragon_exp.runs.folder import RunFolder


@dataclass(frozen=True)
class JobStatus:
    dir: Path
    status: str  # from summary.json, or `waiting` before the job starts
    stop_reason: str | None = None
    step: int = 0
    last_loss: float | None = None  # this and best_loss are validation losses
    best_loss: float | None = None
    error: str | None = None
    solved: float | None = None  # the last val/solved, if the task logs it

    @classmethod
    def of(cls, folder: RunFolder, error: str | None = None) -> "JobStatus":
        """`error` marks the job as failed, even if it died before it could record that."""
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
        if self.error:  # the whole traceback is in the job's log
            return f"failed: {self.error.splitlines()[-1]}"
        loss = "" if self.best_loss is None else f", best validation loss {self.best_loss:.4f}"
        reason = f" ({self.stop_reason})" if self.status == "stopped" else ""
        return f"{self.status} at step {self.step}{reason}{loss}"
