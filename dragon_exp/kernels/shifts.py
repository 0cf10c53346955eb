"""Shifted keys: on the last `shifted` heads, a token's key is the query before it.

The keys are never stored. Inside a chunk they are q, one row off, so it is the small tensors that
move by a row. Only a chunk's first key lies outside it. That key adds an outer product to ρ and to
q's gradient, and one column to the scores.
"""

import torch.nn.functional as F
from torch import Tensor

from dragon_exp.kernels import decays
from dragon_exp.kernels.layer import wide
from dragon_exp.kernels.products import product
from dragon_exp.kernels.torch_steps import Outer, moved


def first_keys(q: Tensor, last_q: Tensor | None, shifted: int) -> Tensor | None:
    """Each chunk's first key on the shifted heads, [shifted, B, chunks, 1, n]; None if all are 0.

    `last_q` [B, H, n, 1] is the query before the first chunk.
    """
    if not shifted or (last_q is None and q.shape[2] == 1):
        return None
    keys = F.pad(q[-shifted:, :, :-1, -1:], (0, 0, 0, 0, 1, 0))
    if last_q is not None:
        keys[:, :, 0] = last_q[:, -shifted:].transpose(0, 1).mT
    return keys


def last_query(q: Tensor, length: int, like: Tensor) -> Tensor:
    """The query of the last token before the padding, [B, H, n, 1]."""
    last = q.flatten(2, 3)[:, :, length - 1, :, None]
    return like.new_empty(like.shape).copy_(last.transpose(0, 1))


def _first_column(column: Tensor, decay: Tensor | None) -> Tensor:
    return decays.causal_(column, None if decay is None else decay[-len(column) :])


def _on_all_heads(x: Tensor, heads: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1) + (heads - len(x), 0))


def score_first_keys_(scores: Tensor, q: Tensor, keys: Tensor, decay: Tensor | None) -> None:
    """Fill in the column that `Steps.scores` leaves at 0."""
    scores[-len(keys) :, ..., :1] = _first_column(q[-len(keys) :] @ keys.mT, decay)


def first_writes(keys: Tensor, written: Tensor) -> Outer:
    """What each chunk's first token adds to ρ on the shifted heads."""
    return _on_all_heads(keys, len(written)), written[..., :1, :]


def keys_times(q: Tensor, keys: Tensor | None, states: Tensor) -> Tensor:
    """Each token's key times its chunk's matrix [n, D]. Without first keys, no head is shifted."""
    if keys is None:
        return product(q, states)
    result = moved(product(q, states), len(keys), down=1)
    result[-len(keys) :, ..., :1, :] = product(keys, states[-len(keys) :])
    return result


def edges_backward(
    q: Tensor,
    keys: Tensor | None,
    d_a: Tensor,
    values: Tensor,
    written: Tensor,
    d_states: Tensor,
    d_last_q: Tensor | None,
    decay: Tensor | None,
    length: int,
) -> tuple[Outer, Tensor | None]:
    """The gradients through the chunks' first keys: a part of q's, and the incoming query's.

    The first outer product is from the scores' first column. The second gives each chunk's last
    query the gradient that it has as the next chunk's first key, or as the outgoing state.
    """
    heads, rows, chunks, size, n = q.shape
    by_token, by_neuron = (q.new_zeros(heads, rows, chunks, 2, last) for last in (size, n))
    d_keys = q.new_zeros(heads, rows, chunks, 1, n, dtype=wide(q.dtype))
    if keys is not None:
        own = slice(heads - len(keys), heads)
        d_column = _first_column(d_a[own] @ values[own, ..., :1, :].mT, decay).mT
        by_token[own, ..., :1, :], by_neuron[own, ..., :1, :] = d_column, keys
        d_keys[own] = product(by_token[own, ..., :1, :], q[own])
        d_keys[own] += product(written[own, ..., :1, :], d_states[own].mT)
    by_token[:, :, :-1, 1, -1].fill_(1)
    by_neuron[:, :, :-1, 1:] = d_keys[:, :, 1:]
    if d_last_q is None:
        return (by_token, by_neuron), None
    by_token[:, :, -1, 1, (length - 1) % size].fill_(1)
    by_neuron[:, :, -1, 1:] = d_last_q.transpose(0, 1).mT
    d_first_q = d_last_q.new_empty(d_last_q.shape).copy_(d_keys[:, :, 0].mT.transpose(0, 1))
    return (by_token, by_neuron), d_first_q
