"""The training order: a seeded permutation for each epoch, in constant time and memory."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dragon_exp.seeds import derive_seed

_BLOCK = 4096
_ROUNDS = 6


def locate(seed: int, size: int, draw: int) -> tuple[int, int]:
    """The epoch and the item (one of `size`) of the `draw`-th row that a run trains on."""
    epoch, place = divmod(draw, size)
    block, offset = divmod(place, _BLOCK)
    return epoch, int(_permuted_block(seed, epoch, size, block)[offset])


@lru_cache(maxsize=8)
def _permuted_block(seed: int, epoch: int, size: int, block: int) -> NDArray[np.uint64]:
    """Permute with a Feistel network over a power of four, repeated until within `size`."""
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed("order", seed, epoch, turn)) for turn in range(_ROUNDS)]
    values = np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK), dtype=np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right ^ key) & mask)
        values[outside] = (left << half) | right
        outside = values >= size
    return values


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
