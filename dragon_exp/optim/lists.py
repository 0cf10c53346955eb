"""Lists of tensors, arranged for torch's multi-tensor kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor

_BLOCK = 2**16  # elements that those kernels give one multiprocessor
_CHUNKS = 30  # the AdamW kernel takes this many in one launch, with room for remainders


def by_device_and_dtype(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group tensors for a multi-tensor kernel. Offloading leaves some on another device."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(kinds.values())


def chunks(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Split each tensor into views, so that a small model's update uses the whole GPU.

    This is done only while a CUDA graph is recorded, where the views cost the host nothing.
    """
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        size = 512 * (sum(x.numel() for x in tensors) // _CHUNKS // 512 + 1)
        if size < _BLOCK:
            return [list(x.view(-1).split(size)) if x.is_contiguous() else [x] for x in tensors]
    return [[tensor] for tensor in tensors]


def flat_chunks(tensors: list[Tensor]) -> list[Tensor]:
    """The `chunks` in one list."""
    return [piece for parts in chunks(tensors) for piece in parts]
