"""`linear`: the BDH authors' attention, with an optional constant decay γ and shifted keys.

    o_t = Σ_{s<t} γ^(t-s) (q_t · k_s) v_s        with q = rope(x)

A key is the token's own query. On a shifted head it is the query of the token before, so the head
reads what followed tokens like the present one.
"""

from typing import Any

import torch
from torch import Tensor

from dragon_exp.models.dragon.mixers.base import Mixer, Shapes, Tensors
from dragon_exp.models.dragon.mixers.documents import ONE, Documents


class RotaryMixer(Mixer):
    """What `linear` and `gated` share: their queries, keys and state."""

    def __init__(self, n_embd: int, n_head: int, n_neurons: int, shifted_heads: int = 0) -> None:
        super().__init__(n_embd, n_head, n_neurons)
        self.shifted_heads = shifted_heads
        self.chunk_size = min(max(2 * n_embd, 128), 512)  # scores and state then cost alike

    def state_shapes(self) -> Shapes:
        neurons = {"head": self.n_head, "neuron": self.head_size}
        last_query = {"last_query": neurons | {"token": 1}} if self.shifted_heads else {}
        return {"state": neurons | {"embd": self.n_embd}} | last_query

    def is_shifted(self, heads: range, like: Tensor) -> Tensor | None:
        """[H, 1, 1]: which of `heads` have shifted keys."""
        if not self.shifted_heads:
            return None
        index = torch.arange(heads.start, heads.stop, device=like.device)
        return (index >= self.n_head - self.shifted_heads)[:, None, None]

    def keys(
        self, q: Tensor, shifted: Tensor | None, kept: Tensors, documents: Documents = ONE
    ) -> tuple[Tensor, Tensors]:
        """The keys [B, H, T, n], and the last query to keep. `kept` is the one before q, if any."""
        if shifted is None:
            return q, ()
        first = kept[0].mT.to(q.dtype) if kept else torch.zeros_like(q[..., :1, :])
        before = documents.continuing(torch.cat([first, q[..., :-1, :]], -2))
        return torch.where(shifted, before, q), tuple([q[..., -1:, :].mT.to(x) for x in kept])


class LinearMixer(RotaryMixer):
    def inputs(self, x: Tensor, v: Tensor, layer: Any) -> tuple[Tensor | None, ...]:
        log_decay = None if layer.log_decay is None else layer.log_decay[:, None, None]
        return layer.rope(x), v, log_decay, self.is_shifted(layer.share.heads, x)

    def token(
        self, state: Tensors, q: Tensor, v: Tensor, log_decay: Tensor | None, shifted: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        """Read o = q · ρ, then write ρ ← γ (ρ + kᵀ v)."""
        rho, (k, kept) = state[0], self.keys(q, shifted, state[1:])
        return q @ rho, (_decayed(rho + k.mT * v, log_decay, 1), *kept)

    def chunk(
        self,
        state: Tensors,
        q: Tensor,
        v: Tensor,
        log_decay: Tensor | None,
        shifted: Tensor | None,
        documents: Documents = ONE,
    ) -> tuple[Tensor, Tensors]:
        """Read the chunk's own tokens through their scores, and earlier ones through ρ."""
        rho, (k, kept) = state[0], self.keys(q, shifted, state[1:], documents)
        length = q.shape[-2]
        t = torch.arange(length, device=q.device)[:, None]
        o = _attend(q, k, v, log_decay, documents)
        o = o + documents.first(_decayed(q @ rho, log_decay, t))
        written = documents.last(_decayed(v, log_decay, length - t))
        rho = documents.carried(_decayed(rho, log_decay, length)) + k.mT @ written
        return o, (rho, *kept)

    def without_state(self, *inputs: Any) -> Tensor:
        q, v, log_decay, shifted = inputs
        return _attend(q, self.keys(q, shifted, ())[0], v, log_decay)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None, documents: Documents = ONE
) -> Tensor:
    t = torch.arange(q.shape[-2], device=q.device)[:, None]
    # Unclamped, the power would overflow above the diagonal.
    return _decayed(documents.within(q @ k.mT).tril(-1), log_decay, (t - t.T).clamp(min=0)) @ v


def _decayed(x: Tensor, log_decay: Tensor | None, steps: Tensor | int) -> Tensor:
    return x if log_decay is None else x * (log_decay * steps).exp()


def alibi_slopes(heads: int) -> list[float]:
    """A slope for each head, γ = exp(-slope), as in ALiBi (Press et al., arXiv 2108.12409)."""
    return [2 ** (-8 * (h + 1) / heads) for h in range(heads)]


def decay_logits(slopes: Tensor) -> Tensor:
    """The logits whose sigmoid is exp(-slope)."""
    return -slopes.expm1().log()
