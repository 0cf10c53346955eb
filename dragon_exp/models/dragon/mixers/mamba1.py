"""`mamba1`: the selective state space of Gu and Dao, arXiv 2312.00752.

Every entry of the state ρ [B, E, M] has its own decay α: ρ ← α ⊙ ρ + β.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dragon_exp.models.dragon.mixers.base import Shapes, Tensors
from dragon_exp.models.dragon.mixers.config import MambaConfig
from dragon_exp.models.dragon.mixers.documents import ONE, Documents
from dragon_exp.models.dragon.mixers.mamba import CausalConv, MambaMixer, matrix, step_bias


class Mamba1Mixer(MambaMixer):
    longest_chunk = 64
    matrices = ("w_in", "w_x", "w_step", "w_out")
    undecayed = ("a_log",)

    def __init__(self, n_embd: int, n_head: int, n_neurons: int, sizes: MambaConfig) -> None:
        super().__init__(n_embd, n_head, n_neurons, sizes)
        width, size, rank = self.width, self.state_size, sizes.step_rank(n_embd)
        self.w_in, self.conv = matrix(n_embd, 2 * width), CausalConv(width)
        self.w_x, self.w_step = matrix(width, rank + 2 * size), matrix(rank, width)
        self.step_bias, self.skip = step_bias(width), nn.Parameter(torch.ones(width))
        self.a_log = nn.Parameter(torch.arange(1.0, size + 1).log().repeat(width, 1))

    def state_shapes(self) -> Shapes:
        memory = {"channel": self.width, "state": self.state_size}
        return {"state": memory, "conv": self.conv.state_shape}

    def token(self, state: Tensors, projected: Tensor) -> tuple[Tensor, Tensors]:
        alpha, beta, r, u, z, kept = self._select(projected, state[1])
        rho = alpha * state[0][:, None] + beta
        return self._read(rho, r, u, z), (rho[:, 0], kept)

    def chunk(
        self, state: Tensors, projected: Tensor, documents: Documents = ONE
    ) -> tuple[Tensor, Tensors]:
        if not torch.is_grad_enabled():
            return self._chunk(state, projected, documents)
        # Each of the scan's passes would otherwise save tensors of [B, T, E, M].
        o, state = checkpoint(
            self._chunk, state, projected, documents, use_reentrant=False, preserve_rng_state=False
        )
        return o, state

    def _chunk(
        self, state: Tensors, projected: Tensor, documents: Documents
    ) -> tuple[Tensor, Tensors]:
        alpha, beta, r, u, z, kept = self._select(projected, state[1], documents)
        alpha = documents.continuing(alpha.transpose(1, 2)).transpose(1, 2)
        # After the pass with a distance j, each token's (α, β) covers the last 2j tokens.
        for j in (2**i for i in range((projected.shape[1] - 1).bit_length())):
            earlier = (0, 0, 0, 0, j, -j)
            beta = beta + alpha * F.pad(beta, earlier)
            alpha = alpha * F.pad(alpha, earlier, value=1)
        rho = alpha * state[0][:, None] + beta
        return self._read(rho, r, u, z), (rho[:, -1].clone(), kept)

    def _select(self, projected: Tensor, kept: Tensor, documents: Documents = ONE) -> Tensors:
        """α and β [B, T, E, M], r [B, T, M], u and z [B, T, E], and the convolution's state."""
        u, z = projected.chunk(2, -1)
        u, kept = self.conv(u, kept, documents)
        sizes = [len(self.w_step), self.state_size, self.state_size]
        low, k, r = (u @ self.w_x).split(sizes, -1)
        step = F.softplus((low @ self.w_step).to(u.dtype) + self.step_bias)[..., None]
        alpha = (-step * self.a_log.to(u.dtype).exp()).exp()
        return alpha, step * u[..., None] * k[..., None, :], r, u, z, kept

    def _read(self, rho: Tensor, r: Tensor, u: Tensor, z: Tensor) -> Tensor:
        return self.output(((rho * r[..., None, :]).sum(-1) + self.skip * u) * F.silu(z))
