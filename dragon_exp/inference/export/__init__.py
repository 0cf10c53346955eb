"""Write a stored model in another format."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from dragon_exp.errors import UsageError, require_extra
from dragon_exp.inference.weights_file import new_file, write_errors_explained, write_weights
from dragon_exp.runs.files import sync
from dragon_exp.runs.stored import HF_HEADER, StoredModel

# What a format imports. The extra that brings it has the format's name.
_NEEDS = {"hf": ["transformers"], "onnx": ["onnx", "onnxruntime", "onnxscript"]}


def export(
    stored: StoredModel, out: Path, kind: str, overwrite: bool, trust_code: bool = False
) -> dict[str, Any]:
    report: dict[str, Any] = {"path": str(out), "format": kind, "step": stored.step}
    if kind in _NEEDS:
        check_exportable(stored, kind, f"--format {kind}")
    if kind == "hf":
        with write_errors_explained(out):
            return report | {"bytes": _export_folder(stored, out, overwrite, trust_code)}
    with new_file(out, overwrite) as temporary:
        if kind == "onnx":
            from dragon_exp.inference.export.onnx_file import onnx_content

            temporary.write_bytes(onnx_content(stored, trust_code))
        else:
            report |= write_weights(stored, temporary, kind)
    return report | {"bytes": out.stat().st_size}


def check_exportable(stored: StoredModel, kind: str, flag: str) -> None:
    if not stored.config.data.is_tokenized:
        raise UsageError(f"{flag} needs a model of text, and {stored.path} is not one.")
    for module in _NEEDS[kind]:
        require_extra(flag, module, kind)


def _export_folder(stored: StoredModel, out: Path, overwrite: bool, trust_code: bool) -> int:
    """Returns the bytes written. Files that the user added to an earlier export are kept."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file, and --format hf writes a folder. Name a new one.")
    if out.exists() and any(not each.name.startswith(".") for each in out.iterdir()):
        if not (out / HF_HEADER).is_file():
            raise UsageError(f"{out} has files that `export` did not write. Name a new folder.")
        if not overwrite:
            raise UsageError(f"{out} exists. Name a new folder, or replace it with --force.")
    from dragon_exp.inference.export.hf_folder import write_folder

    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as temporary:
            write_folder(stored, Path(temporary), trust_code)
            return _move_in(Path(temporary), out)
    except BaseException:
        if is_new:
            shutil.rmtree(out, ignore_errors=True)
        raise


def _move_in(temporary: Path, out: Path) -> int:
    files, stale = sorted(temporary.iterdir(), key=lambda file: file.name == HF_HEADER), []
    with suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads((out / HF_HEADER).read_bytes())["files"]
        stale = [
            x for x in out.iterdir() if x.name in earlier and not (temporary / x.name).exists()
        ]
    for file in files:
        shutil.copymode(temporary / HF_HEADER, file)  # safetensors lets only the owner read
        sync(file)
    size = sum(file.stat().st_size for file in files)
    for file in stale:
        file.unlink()
    for file in files:
        file.replace(out / file.name)
    return size
