"""Generation's latest writes, which wait beside ρ and are added to it together.

A token then only reads ρ, and only the rows of the neurons that fire. It attends to the waiting
tokens directly, as it would inside a chunk.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Recent(NamedTuple):
    """One layer's last `length` tokens, in fixed tensors with room for W."""

    length: Tensor  # int64, [1]
    queries: Tensor  # [B, H, 1 + W, n]. The first is of the token before these: a shifted key.
    values: Tensor  # [B, W, D]
    # The running sum of log decays since ρ was last written, in fp64.
    written_at: Tensor  # [B, H, W], at each token's read and write
    clock: Tensor  # [B, H, 1 + W], after each number of tokens


def new_recent(rho: Tensor, length: Tensor, room: int, dtype: torch.dtype) -> Recent:
    rows, heads, n, width = rho.shape
    return Recent(
        length,
        rho.new_zeros(rows, heads, 1 + room, n, dtype=dtype),
        rho.new_zeros(rows, room, width, dtype=dtype),
        *(rho.new_zeros(rows, heads, size, dtype=torch.float64) for size in (room, 1 + room)),
    )


def keys_of(recent: Recent, count: int, shifted: int) -> Tensor:
    """The first `count` tokens' keys, [B, H, count, n]."""
    keys = recent.queries[:, :, 1 : 1 + count]
    if not shifted:
        return keys
    return torch.cat((keys[:, :-shifted], recent.queries[:, -shifted:, :count]), dim=1)


def fold_(
    state: tuple[Tensor, ...], recent: Recent, count: int, shifted: int, decays: bool
) -> None:
    """Make `state` the one after the first `count` tokens of `recent`."""
    rho, now = state[0], recent.clock[:, :, count, None]
    weights = (now - recent.written_at[:, :, :count]).exp().to(rho.dtype)
    if decays:
        rho *= now.exp().to(rho.dtype)[..., None]
    keys = keys_of(recent, count, shifted).to(rho.dtype)
    values = weights[..., None] * recent.values[:, None, :count].to(rho.dtype)
    with torch.autocast(rho.device.type, enabled=False):
        rho.flatten(0, 1).baddbmm_(keys.flatten(0, 1).mT, values.flatten(0, 1))
    if len(state) > 1:
        state[1].copy_(recent.queries[:, :, count, :, None])
