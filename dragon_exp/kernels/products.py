"""Batched matrix products for the fast executors, by the quickest library for the processor."""

import contextlib
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from dragon_exp.kernels.layer import wide

LEAST_FOR_ONEDNN = 2**24  # multiplications in one matrix's product; a call costs about 20 µs


@cache
def prefers_onednn() -> bool:
    """torch's fp32 products go to MKL, which uses AVX-512 only on Intel's processors.

    On AMD's that have it, oneDNN is twice as fast.
    """
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if has_both and torch.backends.cpu.get_cpu_capability() == "AVX512":
        with contextlib.suppress(OSError):
            return b"AuthenticAMD" in Path("/proc/cpuinfo").read_bytes()
    return False


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    is_large = a.shape[-2] * a.shape[-1] * b.shape[-1] >= LEAST_FOR_ONEDNN
    is_plain = type(a) is type(b) is Tensor and a.is_cpu and a.dtype == torch.float32
    return is_large and is_plain and bool(torch.backends.mkldnn.enabled) and prefers_onednn()


def _by_onednn(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_contiguous() and len(a) > b.shape[1]:  # it copies such an a, so swap the two
        return _by_onednn(b.T, a.T).T
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b over equal batch axes, without autograd."""
    if not _suits_onednn(a, b):
        return a @ b
    out = a.new_empty(*a.shape[:-1], b.shape[-1])
    for slot, left, right in zip(*(x.flatten(0, -3) for x in (out, a, b)), strict=True):
        slot.copy_(_by_onednn(left, right))
    return out


def add_matmul_(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, over one batch axis."""
    if not _suits_onednn(a, b):
        total.baddbmm_(a, b)
        return
    for slot, left, right in zip(total, a, b, strict=True):
        slot.add_(_by_onednn(left, right))


def product(a: Tensor, b: Tensor) -> Tensor:
    """`matmul`, not rounded to half precision."""
    if a.dtype == wide(a.dtype):
        return matmul(a, b)
    if a.is_cuda:
        result = torch.bmm(a.flatten(0, -3), b.flatten(0, -3), out_dtype=torch.float32)
        return result.unflatten(0, a.shape[:-2])
    return matmul(a.float(), b.float())


def add_product_(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += `product(a, b)`, over one batch axis."""
    if a.dtype == total.dtype:
        add_matmul_(total, a, b)
    elif a.is_cuda:
        torch.baddbmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += product(a, b)


def project(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each head's rows [H, ..., i] times its matrix [H, i, j]."""
    return matmul(rows.flatten(1, -2), matrices).unflatten(1, rows.shape[1:-1])


def matrix_gradient(inputs: Tensor, d_outputs: Tensor, wanted: bool) -> Tensor:
    """The gradient of `project`'s matrices, or an empty tensor if it is not wanted."""
    if not wanted:
        return inputs.new_empty(0)
    return product(inputs.flatten(1, -2).mT, d_outputs.flatten(1, -2))
