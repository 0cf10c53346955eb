"""The Dragon layer as the BDH paper (arXiv 2509.26507) writes it, in its two forms.

These are the readable oracles that faster executors are tested against.
"""

from functools import partial

import torch
from torch import Tensor

from dragon_exp.kernels.dropout import keep_mask
from dragon_exp.kernels.layer import Attention, Operands, norm, rope
from dragon_exp.kernels.lowbit import reference as lowbit_reference


def neurons(
    attend: Attention, v: Tensor, layer: Operands, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The neurons' part of the layer, with `attend` as its attention."""
    if layer.lowbit is not None:
        return lowbit_reference.neurons(attend, v, layer, state)
    v = v[:, None]
    x = torch.relu(v @ layer.encoder)
    a, state = attend(rope(x, layer.rotation), v, layer.log_decay, state)
    if layer.sum_over_head is not None:
        a = layer.sum_over_head(a)
    g = x * torch.relu(norm(a) @ layer.encoder_v)
    if layer.observe is not None:
        layer.observe(x, g)
    if layer.dropout is not None:
        p, tokens, units = layer.dropout
        g = g * keep_mask(p, tokens[:, None, :, None], units[:, None, :]) / (1 - p)
    return g.transpose(1, 2).flatten(2) @ layer.decoder, state


def dense_attention(
    q: Tensor, v: Tensor, log_decay: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """a_t = Σ_{s<t} γ^(t-s) (q_t · q_s) v_s, through the T×T scores."""
    length = q.shape[-2]
    t = torch.arange(length, device=q.device)[:, None]

    def decayed(x: Tensor, steps: Tensor | int) -> Tensor:
        return x if log_decay is None else x * (log_decay[:, None, None] * steps).exp()

    # Unclamped, the power would overflow above the diagonal.
    a = decayed((q @ q.mT).tril(-1), (t - t.T).clamp(min=0)) @ v
    if state is None:
        return a, None
    return a + decayed(q @ state, t), decayed(state, length) + q.mT @ decayed(v, length - t)


def recurrent_attention(
    q: Tensor, v: Tensor, log_decay: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The same sum a token at a time: read a_t = q_t · ρ, then write ρ ← γ (ρ + q_tᵀ v_t)."""
    rho = v.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]) if state is None else state
    reads = []
    for q_t, v_t in zip(q.split(1, dim=-2), v.split(1, dim=-2), strict=True):
        reads.append(q_t @ rho)
        rho = rho + q_t.mT * v_t
        if log_decay is not None:
            rho = rho * log_decay.exp()[:, None, None]
    return torch.cat(reads, dim=-2), None if state is None else rho


def _without_fp16(
    attend: Attention, q: Tensor, v: Tensor, log_decay: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Run `attend` in fp32 where autocast would use fp16, whose range the sum `a` exceeds."""
    if q.dtype != torch.float16 or not torch.is_autocast_enabled(q.device.type):
        return attend(q, v, log_decay, state)
    with torch.autocast(q.device.type, enabled=False):
        return attend(q.float(), v.float(), log_decay, None if state is None else state.float())


def dense(v: Tensor, layer: Operands, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    return neurons(partial(_without_fp16, dense_attention), v, layer, state)


def recurrent(
    v: Tensor, layer: Operands, state: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    return neurons(partial(_without_fp16, recurrent_attention), v, layer, state)
