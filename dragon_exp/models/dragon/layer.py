"""The `layer` argument of `Dragon.layer`: one layer's matrices, mixer, rotation and dropout.

Its methods are the steps of the equations. They also hold what the equations should not show,
such as the messages of tensor parallelism. There, H and n count only what this rank holds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dragon_exp.kernels.dropout import Dropout, keep_mask
from dragon_exp.kernels.layer import wide
from dragon_exp.models.contracts import Share
from dragon_exp.models.dragon.mixers.base import Chunking, LayerState, Mixer, run_mixer


@dataclass
class Layer:
    depth: int  # how many layers come before it
    encoder: Tensor  # [H, D, n]
    encoder_v: Tensor  # [H, D, n]
    decoder: Tensor  # [H * n, D], head-major rows
    mixer: Mixer
    chunking: Chunking
    rotation: tuple[Tensor, Tensor]  # from `rotation_at`
    log_decay: Tensor | None  # [H], log γ of `model.decay`; None is γ = 1
    dropout: Dropout | None
    share: Share
    observe: Callable[[str, Tensor], None] | None = None  # gets x and g, each with its name
    starts: Tensor | None = None  # bool [B, T]: the mixer forgets everything before these tokens

    def encode(self, v: Tensor) -> Tensor:
        """v · encoder: from [B, T, D] to [B, H, T, n]."""
        return torch.einsum("btd,hdn->bhtn", self.share.enter(v), self.encoder)

    def mix(self, x: Tensor, v: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        """The mixer's output [B, H or 1, T, D] and new state, for neurons x and values v."""
        if self.observe is not None:
            self.observe("x", x)
        a, state = run_mixer(self.mixer, x, self.share.enter(v)[:, None], self, state)
        return a if self.share.sum_over_head is None else self.share.sum_over_head(a), state

    def encode_v(self, a: Tensor) -> Tensor:
        """a · encoder_v: from [B, H or 1, T, D] to [B, H, T, n]."""
        return torch.einsum("bhtd,hdn->bhtn", a, self.encoder_v)

    def drop(self, g: Tensor) -> Tensor:
        """Dropout on [B, H, T, n], with the same mask on every layout."""
        if self.dropout is None:
            return g
        p, tokens, units = self.dropout
        return g * keep_mask(p, tokens[:, None, :, None], units[:, None, :]) / (1 - p)

    def decode(self, g: Tensor) -> Tensor:
        """concat_heads(g) · decoder: from [B, H, T, n] to [B, T, D]."""
        if self.observe is not None:
            self.observe("g", g)
        return self.share.leave(g.transpose(1, 2).flatten(2) @ self.decoder)

    def rope(self, x: Tensor) -> Tensor:
        """Turn each adjacent pair of neurons in x [B, H, T, n] by its angle at that position."""
        cos, sin = self.rotation
        partners = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        return (x * cos + partners * sin).to(x.dtype)


def rotation_at(
    start: Tensor | int, length: int, neurons: range, head_size: int, base: float, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Cosines and sines [T, n]: pair j turns by t · base^(-2j / head_size) at position t.

    The sine of each pair's first neuron is negated. The fast executors have their own tables, so
    that `recognition.py` notices an edit here and turns them off.
    """
    device = torch.device("cpu") if like.device.type == "mps" else like.device  # MPS has no fp64
    index = torch.arange(neurons.start, neurons.stop, dtype=torch.float64, device=device)
    t = torch.arange(length, dtype=torch.float64, device=device) + start
    angles, second = t[:, None] * base ** (-(index - index % 2) / head_size), index % 2
    cos, sin = (x.to(wide(like.dtype)) for x in (angles.cos(), angles.sin() * (2 * second - 1)))
    return cos.to(like.device), sin.to(like.device)
