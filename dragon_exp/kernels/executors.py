"""Executors by the name that `model.executor` gives."""

import torch

from dragon_exp.kernels import reference
from dragon_exp.kernels.layer import Executor


def choose_executor(name: str, device: torch.device) -> str:
    """What `name` means on this device: `auto` becomes the fastest executor."""
    return "dense" if name == "auto" else name


def get_executor(name: str, device: torch.device) -> Executor:
    executors: dict[str, Executor] = {"dense": reference.dense, "recurrent": reference.recurrent}
    return executors[choose_executor(name, device)]
