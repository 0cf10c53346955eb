"""Executors by the name that `model.executor` gives."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dragon_exp.kernels import chunks, layer, reference


class Executor(NamedTuple):
    neurons: layer.Neurons
    rotation: Callable[..., Tensor] = layer.rotation_table  # makes `Layer.rotation`
    residual: Callable[[Tensor, Tensor], Tensor] = layer.residual
    reads_rounded: bool = False  # whether `Layer.rounded` is worth making


EXECUTORS = {
    "dense": Executor(reference.dense),
    "recurrent": Executor(reference.recurrent),
    "chunked": Executor(partial(chunks.neurons, fused=False), reads_rounded=True),
}


def choose_executor(name: str, device: torch.device) -> str:
    """What `name` means on this device: `auto` becomes the fastest executor."""
    if name != "auto":
        return name
    # `chunked` rotates with complex numbers, which other backends may lack.
    return "chunked" if device.type in ("cpu", "cuda") else "dense"


def get_executor(name: str, like: Tensor) -> Executor:
    """The executor for a stream on `like`'s device and of its dtype."""
    return EXECUTORS[choose_executor(name, like.device)]
