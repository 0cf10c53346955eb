"""Tile sizes of the Triton kernels. They are fixed, since tuning at run time breaks CUDA graphs."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """An [m, n] tile of a product, summed k at a time with `stages` loads in flight."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    flip: int = 0
    fuse: int = 0


# The fastest found on an H100 for the paper's model. They fill its 227 KiB of shared memory.
HOPPER = {
    "encode": Tile(64, 128, 256, 4, 3),
    "gate": Tile(64, 128, 256, 4, 3),
    "gate_backward": Tile(32, 64, 256, 4, 3, 1, 1),
    "encode_backward": Tile(128, 128, 64, 4, 3),
    "scores": Tile(128, 128, 64, 8, 3),
    "scores_backward": Tile(64, 64, 64, 4, 3),
    "scan": Tile(128, 256, 32, 8, 5),
}
HOPPER_STREAMED = Tile(128, 128, 64, 4, 2)  # when D is too wide for a program to hold its weights
PORTABLE = Tile(64, 64, 64, 4, 2)  # within the 99 KiB that every GPU since Ampere has
FP32 = Tile(32, 32, 32, 4, 2)  # without tensor cores, operands live in registers
TOKEN = {"attend": (8192, 4), "emit": (8192, 4)}


@functools.cache
def _properties(device: torch.device) -> tuple[bool, int]:
    properties = torch.cuda.get_device_properties(device)
    return properties.major == 9, properties.multi_processor_count


def processors(device: torch.device) -> int:
    return _properties(device)[1]


def tile_for(kernel: str, like: Tensor, held_width: int = 0) -> Tile:
    """The kernel's tile. One that holds its weights passes their width, D."""
    if like.dtype == torch.float32:
        return FP32
    if not _properties(like.device)[0]:
        return PORTABLE
    tile = HOPPER[kernel]
    if held_width > tile.k and tile.k == 256:
        return HOPPER_STREAMED
    return (
        tile._replace(k=min(tile.k, max(16, 1 << (held_width - 1).bit_length())))
        if held_width
        else tile
    )


@functools.cache
def span(tiles: int, columns: int, device: torch.device) -> int:
    """How many of a column's tiles one program should take, so that all finish soonest."""

    def time(span: int) -> int:
        waves = -(-columns * -(-tiles // span) // processors(device))
        return waves * (span + 2)  # loading the weights costs about two tiles

    return min((-(-tiles // groups) for groups in range(1, 257)), key=time)
