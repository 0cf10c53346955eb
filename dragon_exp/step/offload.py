"""Keep a forward pass's saved tensors in host memory until the backward pass reads them."""

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


def activations_on_host(device: torch.device) -> saved_tensors_hooks:
    """Unlike torch's `save_on_cpu`, this leaves weights where they are, and keeps strides."""

    @torch.compiler.disable
    def pack(x: Tensor) -> tuple[Tensor, bool]:
        is_weight = isinstance(x if x._base is None else x._base, nn.Parameter)
        if is_weight or x.device != device or not _is_dense(x):
            return x.detach(), False
        pinned = device.type == "cuda"
        host = torch.empty_like(x, device="cpu", pin_memory=pinned)
        return host.copy_(x.detach(), non_blocking=pinned), True

    @torch.compiler.disable
    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        x, moved = packed
        return x.to(device, non_blocking=True) if moved else x

    return saved_tensors_hooks(pack, unpack)


def _is_dense(x: Tensor) -> bool:
    """Whether a copy of `x` keeps its strides, which a kernel's backward pass may rely on."""
    axes = sorted(range(x.ndim), key=x.stride, reverse=True) if x.layout == torch.strided else None
    return axes is not None and x.permute(axes).is_contiguous()
