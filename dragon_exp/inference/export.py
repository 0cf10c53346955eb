"""Write a stored model's weights to one file."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from dragon_exp.checkpoint.tensors import read_weights, save_tensors
from dragon_exp.config.parse import to_dict
from dragon_exp.errors import UsageError
from dragon_exp.models.dragon.bdh import to_state_dict
from dragon_exp.models.dragon.lowbit.packing import formats_of, pack_weights
from dragon_exp.runs.files import replacing, system_reason
from dragon_exp.runs.stored import EXPORT_FORMAT, EXPORT_KEY, StoredModel


def export(stored: StoredModel, out: Path, kind: str, overwrite: bool) -> dict[str, Any]:
    if out.is_dir() or (out.exists() and not overwrite):
        raise UsageError(f"{out} exists. Name a new file, or replace a file with --force.")
    model, weights = stored.config.model, read_weights(stored).read_all()
    report: dict[str, Any] = {"path": str(out), "format": kind, "step": stored.step}
    if kind == "bdh":
        weights, report["bdh_config"] = to_state_dict(model, weights)
    elif formats := formats_of(model):
        sizes = {name: weights[name].nbytes for name in formats}
        weights = pack_weights(model, weights)
        report["packed"] = {
            name: {
                "format": formats[name],
                "master_bytes": size,
                "packed_bytes": weights[f"{name}.codes"].nbytes + weights[f"{name}.scales"].nbytes,
            }
            for name, size in sizes.items()
        }
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as temporary:
            if kind == "bdh":
                with temporary.open("wb") as file:
                    torch.save(weights, file)
            else:
                save_tensors(weights, temporary, {EXPORT_KEY: json.dumps(_header(stored))})
    except (OSError, SafetensorError, RuntimeError) as error:  # torch.save raises the last
        raise UsageError(
            f"Cannot write {out}: {system_reason(error)}. Make room, or name another file."
        ) from None
    return report | {"bytes": out.stat().st_size}


def _header(stored: StoredModel) -> dict[str, Any]:
    config = to_dict(stored.config)
    # An export gets shared, so it leaves out the run's folder and its logger's account.
    kept = {key: value for key, value in config.items() if key not in ("run", "logger")}
    names = ("step", "vocab_size", "tokenizer", "fingerprint", "chat_template")
    facts = {key: getattr(stored, key) for key in names}
    version = EXPORT_FORMAT if formats_of(stored.config.model) else 1
    return {"export_format": version, "config": kept, **facts}
