"""Counter-based dropout: a mask is a hash of where and when a unit is, not a random draw.

So a mask is the same for any micro-batch size, on any rank, and in a recomputation. Keys are
int32 tensors whose bits are read as unsigned.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_SIGN = -(2**31)


class Dropout(NamedTuple):
    """One mask, in factors: a unit is kept when mix(token key xor unit key) / 2^32 >= p."""

    p: float
    token_keys: Tensor  # [B, T]
    unit_keys: Tensor  # [units], or [H, n] for Dragon's neurons


def mix_(x: Tensor) -> Tensor:
    """Chris Wellons' lowbias32 hash, in place. The masks make the shifts logical."""
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    x *= 0x7FEB352D
    x ^= (x >> 15).bitwise_and_(0x1FFFF)
    x *= 0x846CA68B - 2**32
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x


def fold(keys: Tensor, value: Tensor | int) -> Tensor:
    """New keys that depend on `keys` and on `value`, which broadcasts against them."""
    # The odd constant moves the hash off its fixed point at 0.
    return mix_((keys ^ value) + 0x3C6EF35F)


def row_keys(seed: int, step: int, rows: range) -> Tensor:
    """[B] keys for these rows of a step's global batch."""
    key = torch.zeros((), dtype=torch.int32)
    for word in (seed >> 31, seed, step):
        key = fold(key, word & 0x7FFFFFFF)
    return fold(key, torch.arange(rows.start, rows.stop, dtype=torch.int32))


def token_keys(rows: Tensor, site: int, length: int, start: Tensor | int = 0) -> Tensor:
    """[B, T] keys for one place in the model (`site`), from the rows' keys [B]."""
    positions = (torch.arange(length, device=rows.device) + start).to(torch.int32)
    return fold(fold(rows, site)[:, None], positions)


def unit_keys(indices: Tensor) -> Tensor:
    """Keys for units with these indices in the whole, unsplit model."""
    return fold(indices.to(torch.int32), 0)


def threshold(p: float) -> int:
    """The least unsigned hash that keeps a unit."""
    return min(round(p * 2**32), 2**32 - 1)


def keep_mask(p: float, tokens: Tensor, units: Tensor) -> Tensor:
    """True where a unit is kept. The two sets of keys broadcast against each other."""
    # Flipping the sign bit turns the unsigned comparison into a signed one.
    return mix_(tokens ^ units).bitwise_xor_(_SIGN) >= threshold(p) + _SIGN
