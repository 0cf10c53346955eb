"""How often a Dragon's neurons fire on some text, and how large their state grows."""

import torch
from torch import Tensor

from dragon_exp.models.contracts import State
from dragon_exp.models.dragon.model import Dragon


def empty_activity(model: Dragon, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Zeros [3, L, H, n]. Per neuron: tokens with x > 0, tokens with g > 0, and final |ρ|².

    All three are sums, so ranks with other rows or other neurons can add theirs together.
    """
    return torch.zeros(3, model.n_layer, model.n_head, model.head_size, device=device, dtype=dtype)


def add_activity(
    totals: Tensor,
    model: Dragon,
    tokens: Tensor,
    state: State,
    piece: int,
    starts: Tensor | None = None,
) -> None:
    """Add the activity on tokens [B, T] that follow `state`, reading `piece` tokens at a time."""
    heads, neurons = (slice(r.start, r.stop) for r in (model.share.heads, model.share.neurons))
    active, gated, squares = totals[:, :, heads, neurons]

    def observe(depth: int, x: Tensor, g: Tensor) -> None:
        active[depth] += (x > 0).sum((0, 2))
        gated[depth] += (g > 0).sum((0, 2))

    for part in (slice(at, at + piece) for at in range(0, tokens.shape[1], piece)):
        more = [] if starts is None else [starts[:, part]]
        state = model.watch(tokens[:, part], state, observe, *more)
    if has_neuron_state(model):
        for depth, rho in enumerate(state.layers[:: len(state.layers) // model.n_layer]):
            squares[depth] += rho.float().square().reshape(*rho.shape[:3], -1).sum((0, 3))


def has_neuron_state(model: Dragon) -> bool:
    """Whether each neuron has its own part of a layer's first state tensor. In a Mamba none has."""
    first = next(iter(model.mixer.state_shapes().values()), {})
    return list(first)[:2] == ["head", "neuron"]
