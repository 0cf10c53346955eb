"""Attention over depth: a layer reads a mix of what the layers before it added.

The history starts as [v], and each layer appends its output minus its input. A finished block of
entries is replaced by its summary. Between layers, the stream is one tensor [K + 1, B, T, D]: the
K candidates, which are the summaries and then the open block's entries, and last v.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.kernels.layer import NORM_EPS, wide

RECENCY = 2.0  # subtracted from a candidate's score for each newer candidate

Hook = Callable[[Tensor], Tensor]


class BlockAttention(nn.Module):
    """Shared by all layers. Parameters are read through `read`, tensor parallelism's hook."""

    def __init__(self, width: int, heads: int, layers_per_block: int) -> None:
        super().__init__()
        self.heads, self.layers_per_block = heads, layers_per_block
        self.gate = nn.Parameter(torch.zeros(()))
        self.query = nn.Parameter(torch.zeros(heads, width // heads))
        self.summary, self.key, self.value, self.out = (
            nn.Parameter(torch.eye(width)) for _ in range(4)
        )

    def start(self, v: Tensor, read: Hook) -> Tensor:
        """The stream before the first layer."""
        return self.extend(v.new_empty(0, *v.shape), v, 1, v, read)

    def mix(self, stream: Tensor, read: Hook) -> Tensor:
        """The next layer's input [B, T, D]."""
        candidates, v = stream[:-1], stream[-1]
        keys, values = (
            (candidates @ read(matrix)).unflatten(-1, (self.heads, -1)).to(wide(v.dtype))
            for matrix in (self.key, self.value)
        )
        size = keys.shape[-1]
        scores = (F.rms_norm(keys, [size], eps=NORM_EPS) * read(self.query)).sum(-1) / size**0.5
        newer = torch.arange(len(candidates) - 1, -1, -1, device=v.device)
        weights = (scores - RECENCY * newer[:, None, None, None]).softmax(0)  # [K, B, T, heads]
        mixed = (weights[..., None] * values).sum(0).flatten(-2).to(v.dtype) @ read(self.out)
        return (v + read(self.gate).tanh() * (mixed - v)).to(v.dtype)

    def extend(
        self, candidates: Tensor, entry: Tensor, count: int, v: Tensor, read: Hook
    ) -> Tensor:
        """Append `entry`, the history's `count`-th, and return the new stream."""
        if count % self.layers_per_block == 0:
            finished = count // self.layers_per_block - 1
            mean = (candidates[finished:].sum(0) + entry) / self.layers_per_block
            candidates, entry = candidates[:finished], (mean @ read(self.summary)).to(v.dtype)
        return torch.cat([candidates, entry[None], v[None]])
