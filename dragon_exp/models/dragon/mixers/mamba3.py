"""`mamba3`: Mamba-3 with a single input and output (github.com/state-spaces/mamba).

It has no convolution. A write blends the token with the one before it, by a weight λ, and the first
pairs of k and r turn by a phase φ that each token advances.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.models.dragon.mixers.base import Shapes, Tensors
from dragon_exp.models.dragon.mixers.config import MambaConfig
from dragon_exp.models.dragon.mixers.documents import ONE, Documents, running_sum
from dragon_exp.models.dragon.mixers.mamba import MambaMixer, matrix, rms, step_bias
from dragon_exp.models.dragon.mixers.scan import scan


class Selected(NamedTuple):
    """What the tokens choose. z is [B, T, E], and the others [B, J, T, size]."""

    z: Tensor
    u: Tensor
    k: Tensor
    r: Tensor
    log_decay: Tensor
    own: Tensor  # λΔ, the weight of a token's own write
    previous: Tensor  # (1 - λ)Δ, the weight with which it writes the token before it again
    phase: Tensor


class Mamba3Mixer(MambaMixer):
    chunk_size = 256
    undecayed = ("k_bias", "r_bias")

    def __init__(self, n_embd: int, n_head: int, n_neurons: int, sizes: MambaConfig) -> None:
        super().__init__(n_embd, n_head, n_neurons, sizes)
        heads, size, self.pairs = self.heads, self.state_size, self.state_size // 4
        self.parts = [*[self.width] * 2, *[self.groups * size] * 2, *[heads] * 3, self.pairs]
        self.w_in = matrix(n_embd, sum(self.parts))
        self.step_bias, self.skip = step_bias(heads), nn.Parameter(torch.ones(heads))
        self.k_gain, self.r_gain = (nn.Parameter(torch.ones(size)) for _ in range(2))
        self.k_bias, self.r_bias = (nn.Parameter(torch.ones(heads, size)) for _ in range(2))

    def state_shapes(self) -> Shapes:
        heads, size, channels = ({axis: size} for axis, size in self.memory_shape().items())
        return {
            "state": heads | size | channels,
            "phase": heads | {"pair": self.pairs},
            "last_key": heads | size,
            "last_value": heads | channels,
        }

    def token(self, state: Tensors, projected: Tensor) -> tuple[Tensor, Tensors]:
        now = self._select(projected, state[1])
        rho = now.log_decay.exp() * _rewritten(state, now) + now.own * now.k.mT * now.u
        return self._finish(now.r @ rho, rho, now)

    def chunk(
        self, state: Tensors, projected: Tensor, documents: Documents = ONE
    ) -> tuple[Tensor, Tensors]:
        now = self._select(projected, state[1])
        # Later tokens see both writes of a token: its own, and its follower's.
        weights = now.own + F.pad(now.previous, (0, 0, -1, 1))
        y, rho = scan(
            now.r, now.k, weights * now.u, now.log_decay, _rewritten(state, now), documents
        )
        return self._finish(y + now.own * (now.r * now.k).sum(-1, keepdim=True) * now.u, rho, now)

    def _select(self, projected: Tensor, phase: Tensor) -> Selected:
        z, u, k, r, step, rate, blend, angle = projected.split(self.parts, -1)
        step, blend = self.by_head(F.softplus(step + self.step_bias)), self.by_head(blend).sigmoid()
        rate = torch.where(rate >= 0, 1 + rate, 1 / (1 - rate.clamp(max=0))).clamp(min=1e-4)
        turns = running_sum(math.pi * step * angle[:, None].tanh())
        phase = (phase[..., None, :] + turns) % math.tau  # unwrapped, it would lose precision
        k = _turn(self.k_gain * rms(self.by_group(k)) + self.k_bias[:, None], phase)
        r = _turn(self.r_gain * rms(self.by_group(r)) + self.r_bias[:, None], phase)
        log_decay = -step * self.by_head(rate)
        return Selected(
            z, self.by_head(u), k, r, log_decay, blend * step, (1 - blend) * step, phase
        )

    def _finish(self, y: Tensor, rho: Tensor, now: Selected) -> tuple[Tensor, Tensors]:
        y = (y + self.skip[:, None, None] * now.u).transpose(1, 2).flatten(2)
        last = [x[..., -1, :] for x in (now.phase, now.k, now.u)]
        return self.output(y * F.silu(now.z)), (rho, *last)


def _rewritten(state: Tensors, now: Selected) -> Tensor:
    """ρ after the first of these tokens has written the token before it again."""
    rho, _, key, value = state
    return rho + now.previous[..., :1, :] * key[..., None] * value[..., None, :]


def _turn(x: Tensor, phase: Tensor) -> Tensor:
    """Rotate the first adjacent pairs of x, one for each phase."""
    count = 2 * phase.shape[-1]
    a, b, cos, sin = x[..., :count:2], x[..., 1:count:2], phase.cos(), phase.sin()
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    return torch.cat([turned, x[..., count:]], -1)
