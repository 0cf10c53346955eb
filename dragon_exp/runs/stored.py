"""Find trained weights in whatever the user names: a run, a checkpoint or an export."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from dragon_exp.config.parse import parse, to_dict
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.config.sections import RunConfig
from dragon_exp.errors import UsageError, require_extra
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
EXPORT_KEY = "dragon_exp"  # in the metadata of a safetensors or an ONNX file
# In a folder for transformers: the same header, and the weights of a model that is not its own.
HF_HEADER, HF_WEIGHTS, HF_PREFIX = "dragon_exp.json", "model.safetensors", "model."

Kind = Literal["checkpoint", "export", "bdh", "hf", "onnx"]


@dataclass(frozen=True)
class StoredModel:
    path: Path
    kind: Kind
    config: Config
    step: int
    vocab_size: int | None
    tokenizer: str | None  # the text of a tokenizer.json, or None for the byte tokenizer
    fingerprint: str | None  # of the data it was trained on
    chat_template: str | None = None
    # A state dict that was merged or edited. It takes the place of the one at `path`.
    weights: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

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

    def header(self) -> dict[str, Any]:
        """What an export says of itself."""
        config = to_dict(self.config)
        # An export gets shared, so it leaves out the run's folder and its logger's account.
        kept = {key: value for key, value in config.items() if key not in ("run", "logger")}
        names = ("step", "vocab_size", "tokenizer", "fingerprint", "chat_template")
        return {"export_format": 1, "config": kept, **{key: getattr(self, key) for key in names}}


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
    if path.name in (HF_WEIGHTS, HF_HEADER) and (path.parent / HF_HEADER).is_file():
        path = path.parent
    if path.is_file():
        return _export(path, "onnx" if _is_onnx_file(path) else "export")
    if (path / HF_HEADER).is_file():
        return _export(path, "hf")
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
    if (path / "config.json").is_file():
        raise UsageError(
            f"{name} has no {HF_HEADER}, which `export --format hf` writes. Copy that file there, "
            "or start a run from a transformers model with model=hf model.pretrained=FOLDER."
        )
    if not path.exists() and (named := Path(RunConfig().root, name)).exists():
        raise UsageError(f"{name} does not exist. Did you mean {named}?")
    problem = "is not" if path.exists() else "does not exist. Name"
    raise UsageError(f"{name} {problem} a run folder, a checkpoint or an exported file.")


def _is_onnx_file(path: Path) -> bool:
    """By its first two fields, which are its version and its producer."""
    with path.open("rb") as file:
        return file.read(11)[2:] == b"\x12\x07pytorch"


def _header_text(path: Path, kind: Kind) -> str | bytes:
    if kind == "hf":
        return (path / HF_HEADER).read_bytes()
    if kind == "export":
        with safe_open(path, framework="numpy") as file:
            return str((file.metadata() or {})[EXPORT_KEY])
    require_extra(f"Opening {path}", "onnx", "onnx")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        metadata = onnx.load_from_string(path.read_bytes()).metadata_props
    except DecodeError:
        return ""
    return str({entry.key: entry.value for entry in metadata}[EXPORT_KEY])


def _export(path: Path, kind: Kind) -> StoredModel:
    file = path / HF_HEADER if kind == "hf" else path
    damaged = UsageError(f"{file} is damaged, or is not a file that `export` wrote.")
    try:
        header = json.loads(_header_text(path, kind))
        version = header["export_format"]
    except UsageError:
        raise
    except (SafetensorError, KeyError, ValueError, TypeError, RecursionError):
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
                path, kind, parse(config), step, vocab_size, tokenizer, fingerprint, template
            )
    raise damaged
