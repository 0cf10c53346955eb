"""Find trained weights in whatever the user names: a run, a checkpoint or an exported file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from dragon_exp.config.parse import parse
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.config.sections import RunConfig
from dragon_exp.errors import UsageError
from dragon_exp.runs.checkpoints import (
    CHAT_TEMPLATE,
    MANIFEST,
    TOKENIZER,
    Checkpoint,
    has_saved,
    newest_intact,
)
from dragon_exp.runs.folder import RunFolder, check_format

EXPORT_FORMAT = 2  # 2 has packed matrices. A file without any is still format 1.
EXPORT_KEY = "dragon_exp"  # in a safetensors file's metadata


@dataclass(frozen=True)
class StoredModel:
    path: Path
    kind: Literal["checkpoint", "export", "bdh"]
    config: Config
    step: int
    vocab_size: int | None
    tokenizer: str | None  # the text of a tokenizer.json, or None for the byte tokenizer
    fingerprint: str | None  # of the data it was trained on
    chat_template: str | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "StoredModel":
        manifest, file = checkpoint.manifest, checkpoint.path / TOKENIZER
        template = checkpoint.path / CHAT_TEMPLATE
        return cls(
            checkpoint.path,
            "checkpoint",
            parse(manifest["config"]),
            checkpoint.step,
            manifest["vocab_size"],
            file.read_text(encoding="utf-8") if file.exists() else None,
            manifest["fingerprint"],
            template.read_bytes().decode() if template.exists() else None,
        )


def is_torch_file(path: Path) -> bool:
    """Whether `torch.save` wrote this file, which is a zip archive."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def find_stored(name: str | Path) -> StoredModel:
    """For a run folder, this finds its newest intact checkpoint."""
    try:
        return _find_stored(name, user_path(name).resolve())
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or name}: {error.strerror}.") from None


def _find_stored(name: str | Path, path: Path) -> StoredModel:
    if is_torch_file(path):
        raise UsageError(
            f"{name} is a torch file, which holds no config. For a BDH state dict, make a run of "
            "it: run.init_from=FILE model.n_layer=N."
        )
    if (path.parent / MANIFEST).is_file() and path.is_file():
        path = path.parent
    if path.is_file():
        return _export(path)
    if (path / MANIFEST).is_file():
        if damage := Checkpoint(path).damage():
            raise UsageError(f"{name} is damaged: {damage}. Name another checkpoint.")
        return StoredModel.of(Checkpoint(path))
    folder = RunFolder(path)
    if checkpoint := newest_intact(folder.checkpoints if folder.checkpoints.is_dir() else path):
        return StoredModel.of(checkpoint)
    if folder.holds_run() and has_saved(folder):
        raise UsageError(f"The checkpoints of {name} were removed. Restore one, or name an export.")
    if folder.holds_run():
        raise UsageError(f"The run {name} has no checkpoint yet.")
    if jobs := sorted(each.parent.name for each in path.glob("*/spec.json")):
        raise UsageError(f"{name} holds several runs. Name one, such as {Path(name, jobs[0])}.")
    if not path.exists() and (named := Path(RunConfig().root, name)).exists():
        raise UsageError(f"{name} does not exist. Did you mean {named}?")
    problem = "is not" if path.exists() else "does not exist. Name"
    raise UsageError(f"{name} {problem} a run folder, a checkpoint or an exported file.")


def _export(path: Path) -> StoredModel:
    damaged = UsageError(f"{path} is damaged, or is not a file that `export` wrote.")
    try:
        with safe_open(path, framework="numpy") as file:
            header = json.loads((file.metadata() or {})[EXPORT_KEY])
        version = header["export_format"]
    except (SafetensorError, KeyError, ValueError, TypeError):
        raise damaged from None
    check_format(path, version, EXPORT_FORMAT)
    match header:
        case {
            "config": dict(config),
            "step": int(step),
            "vocab_size": int() | None as vocab_size,
            "tokenizer": str() | None as tokenizer,
            "fingerprint": fingerprint,
        } if isinstance(template := header.get("chat_template"), str | None):
            return StoredModel(
                path, "export", parse(config), step, vocab_size, tokenizer, fingerprint, template
            )
    raise damaged
