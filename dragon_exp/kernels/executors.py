"""Chooses how a Dragon's layer is computed, by the name that `model.executor` gives.

`chunked` and `fused` are the fast executors. The other names run the layer as it is written.
"""

import importlib.util
import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dragon_exp.errors import UsageError
from dragon_exp.kernels import chunks, layer, residual
from dragon_exp.kernels.triton import toolchain
from dragon_exp.kernels.triton.gpu import is_assumed


class Executor(NamedTuple):
    neurons: layer.Neurons
    rotation: Callable[..., Tensor] = layer.rotation_table  # makes `Operands.rotation`
    residual: Callable[[Tensor, Tensor], Tensor] = layer.residual


FAST = {
    "chunked": Executor(partial(chunks.neurons, fused=False)),
    "fused": Executor(partial(chunks.neurons, fused=True), layer.rotation_steps, residual.residual),
}
HAS_TRITON = importlib.util.find_spec("triton") is not None
# A dict, since torch.compile would trace through functools.cache and start the compiler again.
_TRITON_WORKS: dict[str, bool] = {}


def _can_fuse(device: torch.device) -> bool:
    if is_assumed():
        return True
    if device.type != "cuda" or not HAS_TRITON or torch.version.hip:
        return False
    # A run may be planned for a GPU on a machine that has none.
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)


def _triton_works(name: str) -> bool:
    """`auto` needs a Triton that can compile. `fused` can use cached kernels, or else raises."""
    if name not in _TRITON_WORKS:
        if torch.compiler.is_compiling():  # the compiler needs Triton too, and reports its faults
            return True
        problem = None
        if torch.cuda.is_available():
            problem = toolchain.build_problem() if name == "auto" else toolchain.load_problem()
        if problem and name == "fused":
            raise UsageError(
                f"model.executor=fused needs Triton, but {toolchain.build_problem()}. "
                "Or set model.executor=chunked."
            )
        if problem:  # on a logger that every rank prints, since nodes may differ
            logging.getLogger(__name__).warning(
                f"Triton cannot build kernels: {problem}. Using the slower chunked executor."
            )
        _TRITON_WORKS[name] = problem is None
    return _TRITON_WORKS[name]


def choose_executor(name: str, device: torch.device, unfused: str | None = None) -> str:
    """Resolve `auto` to the fastest executor on this device, and check `fused`.

    `unfused` says why the fast executors do not compute this layer, if that is so.
    """
    if name == "fused" and unfused:
        raise UsageError(
            f"model.executor=fused has no kernels for this layer: {unfused}. "
            "Set model.executor=auto."
        )
    if name == "fused" and not _can_fuse(device):
        raise UsageError(
            "model.executor=fused needs Triton and an NVIDIA GPU from Ampere on, and this run is "
            f"on {device}. Set model.executor=auto."
        )
    if name in ("auto", "fused") and _can_fuse(device) and _triton_works(name):
        return "compiled" if unfused else "fused"
    if name in ("auto", "chunked") and unfused:
        return "autograd"
    if name != "auto":
        return name
    # `chunked` rotates with complex numbers, which other backends may lack.
    return "chunked" if device.type in ("cpu", "cuda") else "dense"


def fast_executor(name: str, like: Tensor) -> Executor | None:
    """For a stream of `like`'s dtype. None if the executor `name` runs the layer as written."""
    # Triton's kernels sum in fp32.
    return FAST.get("chunked" if name == "fused" and like.dtype == torch.float64 else name)
