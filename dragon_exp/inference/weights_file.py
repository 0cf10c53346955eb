"""The weights in one file: an export, or a state dict for the BDH authors' code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from dragon_exp.checkpoint.tensors import read_weights, save_tensors
from dragon_exp.errors import UsageError
from dragon_exp.models.dragon.bdh import to_state_dict
from dragon_exp.models.dragon.lowbit.packing import formats_of, pack_weights
from dragon_exp.runs.files import replacing, system_reason
from dragon_exp.runs.stored import EXPORT_FORMAT, EXPORT_KEY, StoredModel


@contextmanager
def write_errors_explained(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"Cannot write {out}: {system_reason(error)}. Make room, or name another file."
        ) from None


@contextmanager
def new_file(out: Path, overwrite: bool, flag: str = "--force") -> Iterator[Path]:
    """A temporary path, which becomes `out` once it is written. `flag` sets `overwrite`."""
    with write_errors_explained(out):
        if out.is_dir() or (out.exists() and not overwrite):
            raise UsageError(f"{out} exists. Name a new file, or replace a file with {flag}.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as temporary:
            yield temporary


def write_weights(stored: StoredModel, path: Path, kind: str) -> dict[str, Any]:
    """Returns what there is to report."""
    model, weights = stored.config.model, read_weights(stored).read_all()
    if kind == "bdh":
        weights, bdh_config = to_state_dict(model, weights)
        try:
            with path.open("wb") as file:
                torch.save(weights, file)
        except RuntimeError as error:  # torch's word for a full disk
            raise OSError(system_reason(error)) from None
        return {"bdh_config": bdh_config}
    header, report = stored.header(), {}
    if formats := formats_of(model):
        sizes = {name: weights[name].nbytes for name in formats}
        weights, header["export_format"] = pack_weights(model, weights), EXPORT_FORMAT
        report["packed"] = {
            name: {
                "format": formats[name],
                "master_bytes": size,
                "packed_bytes": weights[f"{name}.codes"].nbytes + weights[f"{name}.scales"].nbytes,
            }
            for name, size in sizes.items()
        }
    save_tensors(weights, path, {EXPORT_KEY: json.dumps(header)})
    return report
