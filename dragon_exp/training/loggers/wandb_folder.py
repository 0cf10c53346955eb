"""A run's `wandb/` folder: which W&B run it feeds, and what each launch has logged."""

import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from dragon_exp.errors import UsageError
from dragon_exp.runs.files import read_json, write_json
from dragon_exp.runs.folder import RunFolder


class WandbFolder:
    """W&B gives each launch a folder of its own, called a segment here.

    W&B appends whatever it is sent, so a step that is sent twice shows twice. `segments.json` has
    each segment's last step, or null for an online one whose rows may not all have arrived.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / "wandb"
        self.address: dict[str, Any] = self._read("address.json")  # id, project and entity
        self.segments: dict[str, int | None] = self._read("segments.json")

    def _read(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            return dict(read_json(file)) if file.exists() else {}
        except (ValueError, TypeError):
            raise UsageError(f"{file} is damaged. Delete it.") from None

    @property
    def last_step(self) -> int:
        return max((step for step in self.segments.values() if step is not None), default=-1)

    @property
    def to_upload(self) -> list[Path] | None:
        """The segments for `wandb sync`; None if only the server knows which steps it lacks."""
        if None in self.segments.values():
            return None
        offline = (self.path / name for name in self.segments if name.startswith("offline-"))
        return [segment for segment in offline if segment.is_dir() and not _is_synced(segment)]

    def drop_unfinished(self, run_id: str) -> None:
        """Drop the segments of killed offline launches. They may lack rows, so all are resent."""
        ours = re.compile(rf"offline-run-\d+_\d+-{re.escape(run_id)}(-\d+)?")
        for segment in self.path.glob("offline-run-*"):
            if ours.fullmatch(segment.name) and segment.name not in self.segments:
                if _is_synced(segment):
                    self.record(segment, None)
                else:
                    shutil.rmtree(segment)

    def begin(self, run: Any) -> None:
        self.address = {"id": run.id, "project": run.project, "entity": run.entity or None}
        write_json(self.path / "address.json", self.address)
        if run.offline:
            return
        # This launch sends all that the server lacks, so `wandb sync` must skip the earlier ones.
        for file in self.path.glob(f"offline-run-*/run-{run.id}.wandb"):
            file.with_suffix(".wandb.synced").touch()
            self.segments[file.parent.name] = -1
        self.segments = {name: -1 for name in self.segments if _is_synced(self.path / name)}
        self.record(Path(run.dir).parent, None)

    def record(self, segment: Path, last_step: int | None) -> None:
        self.segments[segment.name] = last_step
        write_json(self.path / "segments.json", self.segments)


def sync_command(folder: RunFolder) -> str:
    return f"python -m dragon_exp sync {shlex.quote(str(folder.path))}"


def _is_synced(segment: Path) -> bool:
    return any(segment.glob("*.wandb.synced"))
