"""The id, name, project and config under which a run appears in W&B."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import yaml

from dragon_exp.config.parse import to_dict
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import flattened, result_keys
from dragon_exp.runs.folder import RunFolder, agent_run
from dragon_exp.runs.names import job_name
from dragon_exp.training.loggers.config import LONGEST_NAME, WandbConfig


def identity(config: Config, folder: RunFolder, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `wandb.init`. `earlier` has the last launch's id, project and entity."""
    spec, options, name = folder.spec(), cast(WandbConfig, config.logger), config.run.name
    shown = to_dict(config) | {"derived": _derived(config, spec)}
    group = options.group and options.group[:LONGEST_NAME]  # a sweep's name may be longer
    labels = {"group": group, "tags": config.run.tags or None}
    if not agent_run():
        where = {"id": earlier.get("id", spec["id"])}
        for key, default in {"project": "dragon_exp", "entity": None}.items():
            given = getattr(options, key) or os.environ.get(f"WANDB_{key.upper()}")
            where[key] = given or earlier.get(key, default)
        return where | labels | {"name": name, "config": shown}
    # W&B reads the agent's id, project and entity from the environment.
    if name == folder.path.name == os.environ["WANDB_RUN_ID"]:
        name = _name_from_agent() or name
    # The agent's keys are dotted, and its `optimizer: muon` would hide a nested node.
    return labels | {"name": name, "config": flattened(shown)}


def _derived(config: Config, spec: Mapping[str, Any]) -> dict[str, Any]:
    """Values to filter and group runs by, which no single config key gives."""
    keys = result_keys(config) | {"seed": None, "data": spec["data"]["fingerprint"]}
    return {
        "condition": hashlib.sha256(
            json.dumps(keys, sort_keys=True, default=str).encode()
        ).hexdigest()[:8],
        "parameters": spec["model"]["parameters"],
        "world_size": spec["layout"]["world_size"],
        "data_fingerprint": spec["data"]["fingerprint"],
    }


def _name_from_agent() -> str | None:
    """A run name made of the values that a W&B sweep agent chose."""
    file = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    chosen = yaml.safe_load(file.read_bytes()) if file.is_file() else {}
    point = {key: entry["value"] for key, entry in chosen.items() if isinstance(entry, dict)}
    return job_name(point, {}) if point else None
