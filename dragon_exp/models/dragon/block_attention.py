"""Dragon with attention over depth: a layer reads a mix of what the layers before it added.

The history starts as [v], and each layer appends its output minus its input. A finished block of
entries is replaced by its summary. Between layers, the stream is one tensor [K + 1, B, T, D]: the
K candidates, which are the summaries and then the open block's entries, and last v.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.kernels.layer import NORM_EPS, Operands, wide
from dragon_exp.models.contracts import Stage
from dragon_exp.models.dragon.model import Dragon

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

    def initial_value(self, name: str, shape: torch.Size) -> Tensor:
        is_matrix = name not in ("gate", "query")
        return torch.eye(shape[0], device="cpu") if is_matrix else torch.zeros(shape, device="cpu")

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


class BlockAttentionDragon(Dragon):
    """A Dragon whose `read`, `layer` and `write` pass the whole stream in place of v."""

    def __init__(
        self, vocab_size: int, layers_per_block: int = 2, residual_heads: int = 4, **keys: Any
    ) -> None:
        super().__init__(vocab_size, **keys)
        self.residual = BlockAttention(self.n_embd, residual_heads, layers_per_block)

    def read(self, tokens: Tensor) -> Tensor:
        v = super().read(tokens)
        return self.residual.extend(v.new_empty(0, *v.shape), v, 1, v, self.share.per_token)

    def layer(
        self, v: Tensor, layer: Operands, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        before = self.residual.mix(v, self.share.per_token)
        after, state = super().layer(before, layer, state)
        return self._extended(v, layer.depth, before, after), state

    def write(self, v: Tensor) -> Tensor:
        return super().write(v[-1])

    def initial_value(self, name: str, generator: torch.Generator) -> Tensor:
        if name.startswith("residual."):
            shape = self.get_parameter(name).shape
            return self.residual.initial_value(name.removeprefix("residual."), shape)
        return super().initial_value(name, generator)

    def stages(self) -> Sequence[Stage]:
        own = [name for name, _ in self.residual.named_parameters("residual")]
        *readers, last = super().stages()
        return [*(Stage(run, [*names, *own]) for run, names in readers), last]

    def summaries_after(self, stage: int) -> int:
        return (stage + 1) // self.residual.layers_per_block

    def _layer_stage(self, index: int, v: Tensor, keys: Tensor | None) -> Tensor:
        before = self.residual.mix(v, self.share.per_token)
        return self._extended(v, index, before, super()._layer_stage(index, before, keys))

    def _extended(self, stream: Tensor, depth: int, before: Tensor, after: Tensor) -> Tensor:
        read = self.share.per_token
        return self.residual.extend(stream[:-1], after - before, depth + 2, after, read)


def build_dragon(
    vocab_size: int,
    residual: str = "plain",
    layers_per_block: int = 2,
    residual_heads: int = 4,
    **keys: Any,
) -> Dragon:
    """The Dragon that a config's `model` keys describe."""
    if residual == "plain":
        return Dragon(vocab_size, **keys)
    return BlockAttentionDragon(vocab_size, layers_per_block, residual_heads, **keys)
