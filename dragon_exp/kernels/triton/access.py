"""How Triton kernels read and write tiles of a contiguous tensor of three axes.

Reads past an edge give zeros, writes there are dropped, and addresses have 64 bits. A read may
start at any row, even a negative one. Its first column must lie on a 16-byte boundary.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dragon_exp.kernels.triton.gpu import gpu_of


def tiled(x: Tensor, height: int, width: int) -> Any:
    """x as an argument for `load` and `store`, in tiles of this size."""
    x = x.contiguous()
    if x.data_ptr() % 16:  # a matrix may be a view into a sharding library's flat buffer
        x = x.clone()
    count, rows, columns = x.shape
    if gpu_of(x.device).capability >= 9:  # it has TMA, the copy engine that descriptors use
        strides = [rows * columns, columns, 1]
        return TensorDescriptor(x, [count, rows, columns], strides, [1, height, width])
    # Triton can emulate a descriptor, but then loads one element at a time.
    return x, rows, columns, tl.constexpr(height), tl.constexpr(width)


@triton.jit
def _pointers(tensor, index, row, column):
    rows = row + tl.arange(0, tensor[3])[:, None]
    columns = column + tl.arange(0, tensor[4])[None, :]
    offsets = (tl.cast(index, tl.int64) * tensor[1] + rows) * tensor[2] + columns
    return tensor[0] + offsets, (rows >= 0) & (rows < tensor[1]) & (columns < tensor[2])


@triton.jit
def load(tensor, index, row, column):
    if isinstance(tensor, tl.tensor_descriptor):
        block = tensor.load([index, row, column])
        tile = block.reshape(block.shape[1], block.shape[2])
    else:
        pointers, inside = _pointers(tensor, index, row, column)
        tile = tl.load(pointers, inside, other=0)
    return tile


@triton.jit
def store(tensor, index, row, column, tile):
    if isinstance(tensor, tl.tensor_descriptor):
        tensor.store([index, row, column], tile.to(tensor.dtype).reshape(tensor.block_shape))
    else:
        pointers, inside = _pointers(tensor, index, row, column)
        tl.store(pointers, tile, inside)


@triton.jit
def dot(a, b, total):
    return tl.dot(a, b, total, input_precision="ieee")  # never tf32


@triton.jit
def add_outer(left, right, index, row, column, total):
    """total + a tile of leftᵀ · right, for an `Outer`. Its few rows are read as one tile."""
    return dot(load(left, index, 0, row).T, load(right, index, 0, column), total)
