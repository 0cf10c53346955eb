"""The machine's devices, and helpers for precision, transfers and memory statistics."""

import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dragon_exp.config.layout import Machine

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def this_machine(launched: int | None = None) -> Machine:
    gpus = torch.cuda.device_count()
    bf16 = gpus > 0 and torch.cuda.is_bf16_supported(including_emulation=False)
    return Machine(gpus, bf16, torch.backends.mps.is_available(), launched)


def device_name(accelerator: str) -> str:
    return torch.cuda.get_device_name() if accelerator == "cuda" else platform.machine()


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    # A cached cast of a shared matrix would add its layers' gradients in the narrow dtype.
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Use torch's deterministic kernels, or attention and embedding gradients would vary.

    That mode would also fill each new tensor with NaN. This costs a pass, so it is turned off.
    """
    memory: Any = torch.utils.deterministic
    was_on, fills = torch.are_deterministic_algorithms_enabled(), memory.fill_uninitialized_memory
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warns)
        memory.fill_uninitialized_memory = fills


@contextmanager
def varying_lengths() -> Iterator[None]:
    """Keep attention from cuDNN, which takes far longer to plan a new length than to run it."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch without making the host wait for the device."""
    if device.type != "cuda":
        return tree_map_only(Tensor, lambda x: x.to(device), batch)
    return tree_map_only(
        Tensor, lambda x: (x.pin_memory() if x.is_cpu else x).to(device, non_blocking=True), batch
    )


def host_copy(tensor: Tensor) -> Tensor:
    """A copy that can be written to a file while training goes on."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def memory_mb(device: torch.device) -> dict[str, float]:
    """In MiB: a GPU's peak allocated and currently reserved memory, or the process's peak."""
    if device.type == "cuda":
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        return {
            "peak_memory_mb": stats["allocated_bytes"]["all"]["peak"] / 2**20,
            "reserved_memory_mb": stats["reserved_bytes"]["all"]["current"] / 2**20,
        }
    if sys.platform == "win32":
        return {}
    import resource

    unit = 2**20 if sys.platform == "darwin" else 2**10
    return {"peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


# Dense bf16 TFLOP/s by NVIDIA's datasheets. The first key found in a device's name is used.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "B200": 2250,
}


def peak_flops(device_name: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if name in device_name), None)
