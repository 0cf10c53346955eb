"""`rwkv8`: each neuron keeps a decaying mean of the values at which it fired.

This is the memory system that burn_dragon calls RWKV-8. The published RWKV-8 is another model,
which matches suffixes with an automaton.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dragon_exp.kernels.layer import wide
from dragon_exp.models.dragon.mixers.base import Mixer, Shapes, Tensors
from dragon_exp.models.dragon.mixers.documents import ONE, Documents

EPS = 1e-6
LEAST_DECAY = 0.5  # `chunk` divides by the decay to the power of its length, which must fit fp32


class Rwkv8Mixer(Mixer):
    longest_chunk = 64
    undecayed = ("decay_logit",)

    def __init__(self, n_embd: int, n_head: int, n_neurons: int) -> None:
        super().__init__(n_embd, n_head, n_neurons)
        neuron, head = torch.linspace(0, 1, self.head_size), torch.linspace(0, 1, n_head)
        self.decay_logit = nn.Parameter((0.995 - 0.22 * neuron - 0.03 * head[:, None]).logit())

    def state_shapes(self) -> Shapes:
        neurons = {"head": self.n_head, "neuron": self.head_size}
        return {"state": neurons | {"embd": self.n_embd}, "mass": neurons}

    def inputs(self, x: Tensor, v: Tensor, layer: Any) -> tuple[Tensor, ...]:
        decay = self.decay_logit.to(wide(x.dtype)).sigmoid().clamp(min=LEAST_DECAY)
        return x, v, decay[:, None]

    def token(self, state: Tensors, x: Tensor, v: Tensor, d: Tensor) -> tuple[Tensor, Tensors]:
        rho, mass, x = state[0], state[1][..., None, :], x.to(d.dtype)
        return _weights(x, mass) @ rho, (d.mT * rho + x.mT * v, (d * mass + x)[..., 0, :])

    def chunk(
        self, state: Tensors, x: Tensor, v: Tensor, d: Tensor, documents: Documents = ONE
    ) -> tuple[Tensor, Tensors]:
        rho, mass, x = state[0], state[1][..., None, :], x.to(d.dtype)
        length, log_d = x.shape[-2], d.log()
        t = torch.arange(length, device=x.device)[:, None]
        faded, last = (log_d * t).exp(), (log_d * length).exp()
        k = x * (log_d * -(t + 1)).exp()
        # Shifted by a token, since subtracting a token's own k would cancel against EPS.
        sums = documents.sums_before(mass, k)
        r = faded * _weights(x, faded * sums[..., :-1, :])
        o = documents.first(r @ rho) + documents.within(r @ k.mT).tril(-1) @ v
        rho = documents.carried(rho) + k.mT @ documents.last(v)
        return o, (last.mT * rho, (last * sums[..., -1:, :])[..., 0, :])


def _weights(x: Tensor, mass: Tensor) -> Tensor:
    """Each neuron's share of the token's firing, over the mass that the neuron has stored."""
    return x / ((x.sum(-1, keepdim=True) + EPS) * (mass + EPS))
