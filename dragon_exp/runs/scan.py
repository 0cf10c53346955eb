"""Find runs under folders and read them as they are: finished, running, killed or damaged.

Nothing here writes a file or takes a lock.
"""

import errno
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dragon_exp.config.compose import unescaped
from dragon_exp.config.parse import parse
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.config.yaml_files import read_yaml
from dragon_exp.errors import UsageError
from dragon_exp.runs.folder import RUN_FORMAT, RunFolder
from dragon_exp.runs.rows import Row, is_number, iter_rows

_NOT_SEARCHED = {"checkpoints", "wandb"}  # large folders inside a run


@dataclass
class ScannedRun:
    folder: RunFolder
    config: Config | None
    spec: dict[str, Any]
    status: str  # summary.json's, or `killed`, or `incomplete`
    problem: str | None  # the run's error, or which of its files cannot be read
    summary: dict[str, Any]
    skipped: set[int] = field(default_factory=set)  # lines that `rows` has left out

    def rows(self) -> Iterator[Row]:
        """Read the file again at each call, since the rows of many runs do not fit in memory."""
        with suppress(OSError):
            yield from iter_rows(self.folder.metrics_file, self.skipped)

    def metrics(self) -> tuple[Row, Row]:
        """Each metric's last value, and the best validation. Step 0's validation is left out."""
        last, best = self.summary.get("last"), self.summary.get("best")
        if self.status == "finished" and isinstance(last, dict) and isinstance(best, dict):
            return _numbers(last), _numbers(best)
        # An unfinished run's summary may lag behind its metrics.jsonl.
        last, best = {}, {}
        for row in self.rows():
            if not row["step"]:
                row = {key: value for key, value in row.items() if not key.startswith("val/")}
            last |= row
            if row["step"] <= self.fork_step:
                continue
            if is_number(loss := row.get("val/loss")) and loss < best.get("val/loss", math.inf):
                best = row
        return _numbers(last), _numbers(best)

    @property
    def fork_step(self) -> float:
        """The step up to which its rows are its parent's; 0 if it is no fork."""
        return step if is_number(step := self.spec_value("fork", "step")) else 0

    def spec_value(self, section: str, key: str) -> Any:
        """An entry of spec.json, or None."""
        found = self.spec.get(section)
        return found.get(key) if isinstance(found, dict) else None


def _numbers(row: Row) -> Row:
    return {key: value for key, value in row.items() if is_number(value)}


def scan_runs(places: Iterable[str | Path], allow_none: bool = False) -> list[ScannedRun]:
    """Every run at or under these folders, once however many links lead to it."""
    found: set[Path] = set()
    for place in places:
        path = user_path(place)
        if not path.is_dir():
            problem = "is not a folder" if path.exists() else "does not exist"
            raise UsageError(f"{place} {problem}. Name a run, a sweep or a folder of runs.")
        runs = set(_find(path.resolve(), set()))
        if not runs and not allow_none:
            raise UsageError(f"There is no run in {place}. Name a run, or a folder above one.")
        found |= runs
    return [_read(RunFolder(path)) for path in sorted(found)]


def _find(path: Path, seen: set[Path]) -> Iterator[Path]:
    if path in seen:
        return
    seen.add(path)
    try:
        entries = list(os.scandir(path))
        folders = [entry for entry in entries if entry.is_dir() and entry.name[0] != "."]
    except OSError:  # the folder is another user's, or was just removed
        return
    names = {entry.name for entry in entries}
    is_run = bool(names & {"spec.json", "metrics.jsonl"}) or names >= {"config.yaml", "train.log"}
    if is_run:
        yield path
    for entry in folders:
        if not (is_run and entry.name in _NOT_SEARCHED):
            below = Path(entry.path)
            yield from _find(below.resolve() if entry.is_symlink() else below, seen)


def _read(folder: RunFolder) -> ScannedRun:
    summary = folder.summary()
    status = summary.get("status")
    if status == "running" and not _has_writer(folder):
        summary = folder.summary()  # it may have ended since the first look
        status = "killed" if summary.get("status") == "running" else summary.get("status")
    config, spec = None, {}
    with suppress(UsageError):
        raw = read_yaml(folder.config_file)
        config = parse(unescaped(raw)) if "run" in raw else None  # without `run`, it was cut short
    with suppress(OSError, UsageError):
        spec = folder.spec()
    parts = {"config.yaml": config, "spec.json": spec, "summary.json": isinstance(status, str)}
    if unread := [name for name, part in parts.items() if not part]:
        problem = f"Missing, damaged or newer than run format {RUN_FORMAT}: {', '.join(unread)}"
        return ScannedRun(folder, config, spec, "incomplete", problem, summary)
    error = summary.get("error")
    return ScannedRun(folder, config, spec, str(status), str(error) if error else None, summary)


def _has_writer(folder: RunFolder) -> bool:
    """Whether the lock is held. Taking it to find out could block a run that is starting."""
    if not hasattr(os, "lockf"):
        return True  # Windows has no such query, so trust the summary
    try:
        with (folder.path / ".lock").open("rb") as lock:
            # This raises for a held flock on NFS and macOS. A local Linux disk needs /proc/locks.
            os.lockf(lock.fileno(), os.F_TEST, 0)
            inode = os.fstat(lock.fileno()).st_ino
        return f":{inode} " in Path("/proc/locks").read_text()
    except OSError as error:
        return error.errno != errno.ENOENT
