"""Counter-based dropout: a mask is a hash of the step, row, token and unit, not a random draw.

So a mask is the same for any micro-batch size, on any rank, and in a recomputation. Keys are int32
tensors whose bits are read as unsigned.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FIRST_MULTIPLIER = 0x7FEB352D
SECOND_MULTIPLIER = 0x846CA68B
_SIGN = -(2**31)


class Dropout(NamedTuple):
    """The keys of one mask. A unit is kept when mix(token key xor unit key) / 2^32 >= p."""

    p: float
    token_keys: Tensor  # [B, T]
    unit_keys: Tensor  # [units], or [H, n] for Dragon's neurons


def _xorshift_(x: Tensor, bits: int) -> Tensor:
    # The mask makes the shift a logical one.
    return x.bitwise_xor_((x >> bits).bitwise_and_(2 ** (32 - bits) - 1))


def mix_(x: Tensor) -> Tensor:
    """Chris Wellons' lowbias32 hash, in place."""
    _xorshift_(x, 16).mul_(FIRST_MULTIPLIER)
    _xorshift_(x, 15).mul_(SECOND_MULTIPLIER - 2**32)
    return _xorshift_(x, 16)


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


def token_keys(rows: Tensor, site: Tensor | int, length: int, start: Tensor | int = 0) -> Tensor:
    """[B, T] keys for one place in the model (`site`), from the rows' keys [B].

    Several int32 sites [S, 1] give [S, B, T].
    """
    positions = (torch.arange(length, device=rows.device) + start).to(torch.int32)
    return fold(fold(rows, site)[..., None], positions)


def unit_keys(indices: Tensor) -> Tensor:
    """Keys for units with these indices in the whole, unsplit model."""
    return fold(indices.to(torch.int32), 0)


def threshold(p: float) -> int:
    """The least unsigned hash that keeps a unit."""
    return min(round(p * 2**32), 2**32 - 1)


def keep_mask(p: float, tokens: Tensor, units: Tensor) -> Tensor:
    """True where a unit is kept. The two sets of keys broadcast against each other."""
    # This is mix(tokens ^ units) >= threshold in half the passes. The hash's first xorshift
    # distributes over xor, so it is applied to the small key tensors. The last xors the high 16
    # bits into the low 16, which matter only if the high bits equal the threshold's. So the
    # threshold's high bits, a constant, are used instead.
    x = _xorshift_(tokens.clone(), 16) ^ _xorshift_(units.clone(), 16)
    x *= FIRST_MULTIPLIER
    _xorshift_(x, 15).mul_(SECOND_MULTIPLIER - 2**32)
    least = threshold(p)
    # Flipping the sign bit turns the unsigned comparison into a signed one.
    return x.bitwise_xor_((least >> 16) + _SIGN) >= least + _SIGN


def drop(x: Tensor, p: float, rows: Tensor | None, site: Tensor | int) -> Tensor:
    """Dropout on x [B, T, units] at one site, with the rows' keys; without keys, x itself."""
    if rows is None:
        return x
    tokens = token_keys(rows, site, x.shape[1])
    units = unit_keys(torch.arange(x.shape[2], device=x.device))
    return x * keep_mask(p, tokens[..., None], units) / (1 - p)
