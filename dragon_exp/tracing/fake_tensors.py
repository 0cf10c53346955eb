"""Fake tensors, which have sizes and no values, made to behave as they would on a GPU.

A torch without CUDA cannot fake CUDA tensors, since autograd asks the driver for streams. So the
device is the fake `cpu:0`, the host is plain `cpu`, and CUDA's differences are added by hand.
This file and memory_tracker.py hold every use of torch's private API that planning needs. The tests
in tests/tracing/ fail when that API changes.
"""

import copy
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import _disable_current_modes

from dragon_exp.errors import UsageError
from dragon_exp.kernels.triton.gpu import H100, assuming

T = TypeVar("T")
DEVICE = torch.device("cpu", 0)
aten = torch.ops.aten

# Autocast runs these in fp32 on CUDA, and leaves them alone on a CPU.
_FP32_OPS = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p logsumexp reciprocal rsqrt
    pow.Tensor_Scalar pow.Tensor_Tensor softplus layer_norm group_norm cosine_similarity
"""
_FP32_REDUCTIONS = "softmax.int log_softmax.int cumsum cumprod sum sum.dim_IntList"
_INTERNAL_FILES = (
    str(Path(torch.__file__).parent),
    __file__,
    str(Path(__file__).with_name("memory_tracker.py")),
)
_DATA: Any = Tensor.data


class UntraceableError(Exception):
    """The code needs a tensor's values, or failed for a reason of its own."""


@contextmanager
def fake_mode(accelerator: str) -> Iterator[None]:
    """Inside, every new tensor is fake, and one on `DEVICE` stands for one on `accelerator`.

    It patches torch, since a `TorchFunctionMode` is off in backward passes and custom operators.
    """
    with (
        warnings.catch_warnings(action="ignore"),
        patch.multiple(logging.getLogger(FakeTensor.__module__), disabled=True),
        patch.multiple(FakeTensor, data=property(_DATA.__get__, _set_data), new_tensor=_new_tensor),
        patch.multiple(FakeTensor, __deepcopy__=_deep_copy),
        patch.multiple(
            torch, tensor=_on_device(torch.tensor), as_tensor=_on_device(torch.as_tensor)
        ),
        patch.multiple(torch.utils, swap_tensors=_swap),
        # Every fake storage's address is 0, and code may tell storages apart by theirs.
        patch.multiple(UntypedStorage, data_ptr=lambda storage: storage._cdata),
        _like_cuda() if accelerator == "cuda" else nullcontext(),
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.enable_grad(),
    ):
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # users' code may raise anything at a tensor with no values
            reason = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
            if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
                reason = f"{error.func} needs values"
            frames = traceback.extract_tb(error.__traceback__)
            frame = next(each for each in reversed(frames) if is_own_code(each.filename))
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            raise UntraceableError(f"{reason}, at {where}") from error


def is_own_code(file: str) -> bool:
    """Whether a file is the project's or a user's, rather than torch's or the tracer's."""
    return not file.startswith(_INTERNAL_FILES)


def fake_copy(module: nn.Module) -> nn.Module:
    """Inside `fake_mode`: a copy of a real module, with fake tensors."""
    copies: dict[int, Any] = {}
    for x in (*module.parameters(), *module.buffers()):
        fake = torch.empty_like(x)
        copies[id(x)] = nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake
    return on_real_tensors(copy.deepcopy)(module, copies)


@contextmanager
def fake_process_group(rank: int, world: int) -> Iterator[None]:
    """A process group of any size, whose other ranks need not exist."""
    from torch.distributed.fsdp._fully_shard import _fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with (
        patch.multiple(sys, excepthook=sys.excepthook),  # torch would add the rank to each line
        patch.multiple(_fully_shard, _get_device_from_mesh=lambda _: DEVICE),
    ):
        dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
        try:
            yield
        finally:
            dist.destroy_process_group()


def on_real_tensors(function: Callable[..., T]) -> Callable[..., T]:
    """The function, on real tensors even inside `fake_mode`."""
    return _disable_current_modes()(function)


def _on_device(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Move the result afterwards: torch first builds a real tensor, which has no device index."""
    return lambda *args, device=None, **options: make(*args, **options).to(device=device)


def _new_tensor(like: Tensor, numbers: Any, **options: Any) -> Tensor:
    alike: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
    return torch.tensor(numbers, **alike | options)


def _set_data(tensor: FakeTensor, data: Tensor) -> None:
    """Set `data`, and the device too: torch would leave a fake tensor on its old one."""
    _DATA.__set__(tensor, data)
    tensor.fake_device = data.device


def _deep_copy(tensor: FakeTensor, memo: object) -> Tensor:
    """torch's own deep copy of a fake tensor later crashes the process. torchmetrics makes one."""
    kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor.requires_grad_
    return kind(tensor.detach().clone(), tensor.requires_grad)


def _swap(first: Tensor, second: Tensor) -> None:
    """`Module.to` swaps fake tensors, and torch's swap refuses fake mode's own weak references."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


@contextmanager
def _like_cuda() -> Iterator[None]:
    is_cuda = property(lambda tensor: tensor.device == DEVICE)
    with (
        patch.multiple(FakeTensor, is_cuda=is_cuda),
        assuming(H100),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        for names, kernel in ((_FP32_OPS, _in_fp32), (_FP32_REDUCTIONS, _reduce_in_fp32)):
            for name in names.split():
                packet, _, overload = name.partition(".")
                op = getattr(getattr(aten, packet), overload or "default")
                library.impl(name, partial(kernel, op), "AutocastCPU")
        library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
        library.impl("dropout", _dropout, "AutogradCPU")
        yield


def _is_half(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.bfloat16, torch.float16)


def _in_fp32(op: Any, *args: Any, **options: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return op(*(x.float() if _is_half(x) else x for x in args), **options)


def _reduce_in_fp32(op: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    if _is_half(x) and not any(isinstance(a, torch.dtype) for a in (*args, *options.values())):
        options["dtype"] = torch.float32
    with torch.autocast("cpu", enabled=False):
        return op(x, *args, **options)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """CUDA keeps a mask of bytes, and a CPU one of floats."""
    return aten.native_dropout(x, p, train)[0] if train and p else x


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Use CUDA's kernel. A CPU stores the T×T weights in more cases, such as with dropout."""
    is_plain, width = q.ndim == 4 and q.dtype != torch.float64, q.shape[-1]
    if is_plain and _is_half(q) and mask is None and width <= 256:
        return aten._scaled_dot_product_flash_attention(q, k, v, p, causal, scale=scale)[0]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, q.new_full((), -torch.inf))
    if is_plain and k.shape[1] == q.shape[1] and width * q.element_size() % 16 == 0:
        bias = None if mask is None else mask.expand(*q.shape[:-1], k.shape[-2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(q, k, v, bias, True, p, causal, scale=scale)[0]
    plain = aten._scaled_dot_product_attention_math
    return plain(q, k, v, mask, p, causal, scale=scale, enable_gqa=enable_gqa)[0]
