"""How often a Dragon's neurons fire on some text, and how large their state grows."""

import torch
from torch import Tensor

from dragon_exp.models.contracts import State
from dragon_exp.models.dragon.model import Dragon


def empty_activity(model: Dragon, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[3, L, H, n]: for each neuron, its tokens with x > 0 and with g > 0, and its |ρ|² at the end.

    Each is a sum, so ranks that hold other rows or other neurons add their tallies up.
    """
    return torch.zeros(3, model.n_layer, model.n_head, model.head_size, device=device, dtype=dtype)


def add_activity(tally: Tensor, model: Dragon, tokens: Tensor, state: State, piece: int) -> None:
    """Count tokens [B, T] that follow `state`, which are read `piece` at a time."""
    heads, neurons = (slice(r.start, r.stop) for r in (model.share.heads, model.share.neurons))
    active, gated, squares = tally[:, :, heads, neurons]

    def see(depth: int, x: Tensor, g: Tensor) -> None:
        active[depth] += (x > 0).sum((0, 2))
        gated[depth] += (g > 0).sum((0, 2))

    for part in tokens.split(piece, dim=1):
        state = model.watch(part, state, see)
    for depth, rho in enumerate(state.layers):
        squares[depth] += rho.float().square().sum((0, 3))
