"""`mamba2`: the state space of Dao and Gu, arXiv 2405.21060, with one decay a head and token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.models.dragon.mixers.base import Shapes, Tensors
from dragon_exp.models.dragon.mixers.config import MambaConfig
from dragon_exp.models.dragon.mixers.documents import ONE, Documents
from dragon_exp.models.dragon.mixers.mamba import CausalConv, MambaMixer, matrix, rms, step_bias
from dragon_exp.models.dragon.mixers.scan import scan


class Mamba2Mixer(MambaMixer):
    chunk_size = 256

    def __init__(self, n_embd: int, n_head: int, n_neurons: int, sizes: MambaConfig) -> None:
        super().__init__(n_embd, n_head, n_neurons, sizes)
        width, heads, keys = self.width, self.heads, self.groups * self.state_size
        self.w_in = matrix(n_embd, 2 * width + 2 * keys + heads)
        self.conv, self.gain = CausalConv(width + 2 * keys), nn.Parameter(torch.ones(width))
        self.step_bias, self.skip = step_bias(heads), nn.Parameter(torch.ones(heads))
        self.a_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())

    def state_shapes(self) -> Shapes:
        return {"state": self.memory_shape(), "conv": self.conv.state_shape}

    def token(self, state: Tensors, projected: Tensor) -> tuple[Tensor, Tensors]:
        z, u, k, r, step, log_decay, kept = self._select(projected, state[1])
        rho = log_decay.exp() * state[0] + step * k.mT * u
        return self._gate(r @ rho, u, z), (rho, kept)

    def chunk(
        self, state: Tensors, projected: Tensor, documents: Documents = ONE
    ) -> tuple[Tensor, Tensors]:
        z, u, k, r, step, log_decay, kept = self._select(projected, state[1], documents)
        y, rho = scan(r, k, step * u, log_decay, state[0], documents)
        own = step * (r * k).sum(-1, keepdim=True) * u  # a Mamba also reads the present token
        return self._gate(y + own, u, z), (rho, kept)

    def _select(self, projected: Tensor, kept: Tensor, documents: Documents = ONE) -> Tensors:
        """z [B, T, E]; u, k, r, Δ and ℓ, each [B, J, T, size]; the convolution's state."""
        width, keys = self.width, self.groups * self.state_size
        z, inner, step = projected.split([width, width + 2 * keys, self.heads], -1)
        inner, kept = self.conv(inner, kept, documents)
        u, k, r = inner.split([width, keys, keys], -1)
        step = F.softplus(step + self.step_bias)
        log_decay = self.by_head(-step * self.a_log.to(step.dtype).exp())
        k, r = self.by_group(k), self.by_group(r)
        return z, self.by_head(u), k, r, self.by_head(step), log_decay, kept

    def _gate(self, y: Tensor, u: Tensor, z: Tensor) -> Tensor:
        y = (y + self.skip[:, None, None] * u).transpose(1, 2).flatten(2) * F.silu(z)
        return self.output(self.gain * rms(y.unflatten(-1, (self.groups, -1))).flatten(-2))
