"""The folder of checkpoints: which are intact, which is best, and which to keep.

A checkpoint is written in a hidden folder and renamed when complete, so a crash never leaves a
partial `step-N`. Its manifest has a checksum of each file and of itself, to detect later damage.
"""

import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dragon_exp.config.parse import parse
from dragon_exp.config.sections import CheckpointConfig
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.files import read_json, sync, update_link, write_json
from dragon_exp.runs.folder import RunFolder, check_format

# 2 has averaged weights, and 3 has files of frozen ones. A checkpoint with neither is format 1.
CHECKPOINT_FORMAT = 3
MANIFEST = "checkpoint.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
CARRIED = "carried-*.safetensors"  # a streamed run's state, which only resuming reads
FROZEN = "frozen*.safetensors"  # weights that never train; checkpoints share these files
SAVED = "Saved"  # starts the line that each checkpoint leaves in the run's log
_NAME = re.compile(r"step-(\d+)(-unvalidated)?")
_FIELDS: dict[str, Any] = {
    "checkpoint_format": int,
    "files": dict,
    "step": int,
    "owes_validation": bool,
    "val_loss": float | None,
    "vocab_size": int | None,
    "fingerprint": object,
    "config": dict,
    "state": dict,
}


def checkpoint_name(step: int, owes_validation: bool) -> str:
    """A step that was saved before its validation may be saved again after it."""
    return f"step-{step:08d}" + "-unvalidated" * owes_validation


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return dict(read_json(self.path / MANIFEST))

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def named_step(self) -> int:
        """The step in the folder's name, which can be read even if the manifest is damaged."""
        return int(self.path.name.split("-")[1])

    @property
    def owes_validation(self) -> bool:
        return bool(self.manifest["owes_validation"])

    def damage(self) -> str | None:
        """What is wrong with the files, if anything."""
        if not self.has_intact_manifest():
            return f"{MANIFEST} is missing, cut short or changed"
        for name, checksum in self.manifest["files"].items():
            if not (self.path / name).is_file() or _checksum(self.path / name) != checksum:
                return f"{name} is missing, cut short or changed"
        return None

    def has_intact_manifest(self) -> bool:
        try:
            manifest = self.manifest
        except (OSError, ValueError, TypeError):
            return False
        if isinstance(version := manifest.get("checkpoint_format"), int):
            check_format(self.path, version, CHECKPOINT_FORMAT)
        if not all(isinstance(manifest.get(key, ...), kind) for key, kind in _FIELDS.items()):
            return False
        if "checksum" in manifest:
            return bool(manifest["checksum"] == _with_checksum(manifest)["checksum"])
        # Version 0.1 wrote no checksum, so check what can be told without one.
        try:
            parse(manifest["config"])
        except UsageError:
            return False
        name = checkpoint_name(self.step, self.owes_validation)
        return (
            manifest.keys() == _FIELDS.keys()
            and (self.path.name == name or not _NAME.fullmatch(self.path.name))
            and bool(manifest["files"].keys() & {"model.safetensors", ".metadata"})
        )


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    names = [_NAME.fullmatch(path.name) for path in folder.glob("step-*")]
    order = sorted((int(name[1]), not name[2], name[0]) for name in names if name)
    return [Checkpoint(folder / name) for *_, name in order]


def newest_intact(folder: Path) -> Checkpoint | None:
    """The newest undamaged checkpoint, or None if the folder has none at all."""
    checkpoints = list_checkpoints(folder)
    for checkpoint in reversed(checkpoints):
        damage = checkpoint.damage()
        if damage is None:
            return checkpoint
        log.warning(f"{checkpoint.path} is damaged ({damage}). Falling back to an earlier one.")
    if checkpoints:
        raise UsageError(
            f"Every checkpoint in {folder} is damaged. Restore one, or train under another "
            "run.name."
        )
    return None


def has_saved(run: RunFolder) -> bool:
    """Whether the run ever wrote a checkpoint, even if it has been removed since."""
    if run.summary().get("status") in ("finished", "stopped"):
        return True
    if not run.log_file.is_file():
        return False
    with run.log_file.open("rb") as lines:
        return any(re.fullmatch(rf"\S+ \S+ {SAVED} step-\S+\s*".encode(), line) for line in lines)


def clean_up(folder: Path, resumed: Checkpoint | None) -> None:
    """Remove what a killed writer left, and set aside the damaged checkpoints after `resumed`."""
    for leftover in folder.glob(".step-*"):
        shutil.rmtree(leftover)
    checkpoints = list_checkpoints(folder)
    for damaged in checkpoints[checkpoints.index(resumed) + 1 :] if resumed else []:
        aside = damaged.path.with_name(f"damaged-{damaged.path.name}")
        shutil.rmtree(aside, ignore_errors=True)
        damaged.path.rename(aside)
    if resumed:
        update_link(folder / "last", resumed.path)


def staging(path: Path) -> Path:
    """Where the checkpoint `path` is while it is written or removed."""
    return path.with_name(f".{path.name}")


def commit(path: Path, manifest: dict[str, Any]) -> None:
    """Write the manifest beside the staged files, and rename their folder to `path`."""
    staged = staging(path)
    files = sorted(staged.iterdir())
    for file in files:
        sync(file)
    checksums = {file.name: _checksum(file) for file in files}
    write_json(staged / MANIFEST, _with_checksum({"files": checksums} | manifest))
    sync(staged)
    staged.rename(path)
    sync(path.parent)


@contextmanager
def without_carried(checkpoint: Checkpoint) -> Iterator[Path]:
    """A valid checkpoint folder to share, without the carried state that only resuming needs."""
    files = checkpoint.manifest["files"]
    kept = {name: checksum for name, checksum in files.items() if not Path(name).match(CARRIED)}
    if kept == files:
        yield checkpoint.path
        return
    with tempfile.TemporaryDirectory() as name:
        for file in kept:
            (Path(name) / file).symlink_to((checkpoint.path / file).resolve())
        write_json(Path(name) / MANIFEST, _with_checksum(checkpoint.manifest | {"files": kept}))
        yield Path(name)


def prune(folder: Path, config: CheckpointConfig) -> None:
    """Keep the newest and the best, and point `last` and `best` at them."""
    checkpoints = list_checkpoints(folder)
    intact = filter(Checkpoint.has_intact_manifest, checkpoints)
    losses = {each: loss for each in intact if (loss := each.manifest["val_loss"]) is not None}
    best = sorted(losses, key=losses.__getitem__)[: config.keep_best]
    update_link(folder / "last", checkpoints[-1].path)
    if best:
        update_link(folder / "best", best[0].path)
    else:
        (folder / "best").unlink(missing_ok=True)
    for checkpoint in checkpoints[: -config.keep_last]:
        if checkpoint not in best:
            shutil.rmtree(checkpoint.path.rename(staging(checkpoint.path)))


def _with_checksum(manifest: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return rest | {"checksum": f"{zlib.crc32(json.dumps(rest).encode()):08x}"}


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}:{crc:08x}"
