"""Build spec.json: the sizes, layout, kernels and versions of a run on this machine."""

import dataclasses
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch
from torch import nn

from dragon_exp.config.layout import Layout
from dragon_exp.config.parse import to_dict
from dragon_exp.config.schema import Config
from dragon_exp.data.build import describe_data
from dragon_exp.data.contracts import Dataset
from dragon_exp.hardware.devices import device_name
from dragon_exp.models.contracts import Stateful, Tunable, offers
from dragon_exp.models.dragon.lowbit.config import QuantConfig
from dragon_exp.models.dragon.lowbit.spec import describe_lowbit
from dragon_exp.optim.build import muon_matrices
from dragon_exp.optim.groups import Groups
from dragon_exp.step.capture import uses_program
from dragon_exp.step.compiling import compiles_layers
from dragon_exp.step.stepper import is_deterministic
from dragon_exp.training.callbacks.custom import custom_callbacks

_PACKAGES = ("dragon-exp", "torch", "lightning", "hydra-core", "deepspeed", "triton", "wandb")


def build_spec(
    config: Config, layout: Layout, model: nn.Module, dataset: Dataset
) -> dict[str, Any]:
    groups = Groups(config.groups, model)
    executor, reason = executor_of(model, layout)
    capture = None
    if uses_program(config, layout, custom_callbacks(config)):
        capture = "cuda_graph" if layout.accelerator == "cuda" else "eager"
    return {
        "model": {
            **to_dict(config.model),
            "vocab_size": getattr(dataset, "vocab_size", None),
            "parameters": sum(p.numel() for p in model.parameters()),
            "shapes": {name: list(p.shape) for name, p in model.named_parameters()},
        },
        "optimizer": {
            **to_dict(config.optimizer),
            "muon_matrices": muon_matrices(config.optimizer, model),
            "groups": {name: groups.members(name) for name in config.groups},
        },
        "layout": {
            **dataclasses.asdict(layout),
            "world_size": layout.world,
            "data": layout.data,
            "device": device_name(layout.accelerator),
        },
        "kernel": {
            "executor": executor,
            "executor_reason": reason,
            "precision": layout.precision,
            "compile": config.trainer.compile is True,
            "compiled_layers": compiles_layers(config, layout),
            "capture": capture,
            "deterministic": is_deterministic(config, layout.accelerator),
            "lean": config.memory.lean,
        },
        "state_layout": state_layout(model),
        "lowbit": _lowbit(config, layout, model, dataset),
        "data": describe_data(dataset),
        "versions": _versions(),
        "git": _git(),
    }


def executor_of(model: nn.Module, layout: Layout) -> tuple[str | None, str | None]:
    """A Dragon's executor with `auto` resolved, and why its layer must run as written, if so."""
    if not isinstance(model, Tunable):
        return None, None
    return model.executor_on(torch.device(layout.accelerator))


def state_layout(model: object) -> dict[str, Any] | None:
    """The shapes of each layer's recurrent state, for one row."""
    if not offers(model, Stateful):
        return None
    if hasattr(model, "state_shapes"):
        return {"tracks_position": True, "layers": model.state_shapes()}
    layers = [
        {"state": {f"axis_{axis}": size for axis, size in enumerate(state.shape)}}
        for state in model.initial_state(1).layers
    ]
    return {"tracks_position": True, "layers": layers}


def _lowbit(
    config: Config, layout: Layout, model: nn.Module, dataset: Dataset
) -> dict[str, Any] | None:
    """The low-bit settings. A quantized run is also traced, to list the tensors that it saves."""
    spec = describe_lowbit(config, model)
    if spec is None or config.model.quant == QuantConfig():
        return spec
    from dragon_exp.tracing.saved_tensors import saved_tensors

    inventory = saved_tensors(config, layout, dataset)
    kept = (entry["bytes"] for entry in inventory or [] if entry["fate"] == "kept")
    return spec | {"saved_bytes": None if inventory is None else sum(kept), "inventory": inventory}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _git() -> dict[str, Any] | None:
    """The commit that the current folder has checked out."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        found = subprocess.run(command, capture_output=True, text=True, check=True, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return None
    commit, _, dirty = found.stdout.strip().partition("-")
    return {"commit": commit, "dirty": bool(dirty)}
