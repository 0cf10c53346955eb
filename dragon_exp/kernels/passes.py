"""The layer's forward and backward passes, chunk by chunk, as four custom operators.

Attention is dense inside a chunk of C tokens, and goes through ρ between chunks. Activations are
head-major, [H, B, chunks, C, ·], so that every product is a batched one with no transposed copy.
The plain products are here. Work that gains from fusion goes to a set of `Steps`.

Each pass is cut in two where tensor parallelism may have to sum `a`. An operator cannot return
None, so an empty tensor stands for a result that was not asked for.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dragon_exp.kernels import rounding
from dragon_exp.kernels.layer import wide
from dragon_exp.kernels.steps import Steps, get_steps
from dragon_exp.kernels.torch_steps import lags, product, project


def operator(function: Callable[..., Any]) -> torch.library.CustomOpDef:
    """A custom operator, opaque to torch.compile, that picks its own dtypes."""

    @functools.wraps(function)
    def without_autocast(first: Tensor, *rest: Any) -> Any:
        with torch.autocast(first.device.type, enabled=False):
            return function(first, *rest)

    name = f"dragon_exp::{function.__name__}"
    schema = torch.library.infer_schema(function, mutates_args=())
    return torch.library.custom_op(name, without_autocast, mutates_args=(), schema=schema)


class _Ages(NamedTuple):
    """How many times γ applies between a token and the ρ on either side of its chunk."""

    read: Tensor  # [C, 1], since the chunk began
    write: Tensor  # [chunks, C, 1], until it ends
    chunk: Tensor  # [chunks]; the last chunk's padding takes no time


def _positions(like: Tensor) -> Tensor:
    return torch.arange(like.shape[3], device=like.device)[:, None]


def _ages(like: Tensor, length: int) -> _Ages:
    chunks, size = like.shape[2:4]
    read = _positions(like)
    chunk = (length - size * torch.arange(chunks, device=like.device)).clamp_(0, size)
    return _Ages(read, (chunk[:, None, None] - read).clamp_(min=0), chunk)


def _decayed(x: Tensor, log_decay: Tensor | None, age: Tensor) -> Tensor:
    if log_decay is None:
        return x
    return (x * (log_decay.view(-1, 1, 1, 1, 1) * age).exp()).to(x.dtype)


def _chunk_decay(log_decay: Tensor | None, ages: _Ages) -> Tensor | None:
    return None if log_decay is None else (log_decay[:, None] * ages.chunk).exp()


def matrix_gradient(inputs: Tensor, d_outputs: Tensor, wanted: bool) -> Tensor:
    if not wanted:
        return inputs.new_empty(0)
    return product(inputs.flatten(1, -2).mT, d_outputs.flatten(1, -2))


def _matrix_gradient_like(matrix: Tensor, wanted: bool) -> Tensor:
    return (
        matrix.new_empty(matrix.shape, dtype=wide(matrix.dtype)) if wanted else matrix.new_empty(0)
    )


def _for_each_head(v: Tensor, encoder: Tensor) -> Tensor:
    return encoder.new_empty(len(encoder), *v.shape).copy_(v)


def chunk_states(
    steps: Steps,
    q: Tensor,
    values: Tensor,
    log_decay: Tensor | None,
    first: Tensor | None,
    length: int,
) -> tuple[Tensor, Tensor | None]:
    """What `Steps.scan` returns. A single chunk with no initial state needs no states."""
    if first is None and q.shape[2] == 1:
        return q.new_empty(0), None
    ages = _ages(q, length)
    written = _decayed(values, log_decay, ages.write)
    return steps.scan(q, written, _chunk_decay(log_decay, ages), first, False)


@operator
def attend(
    v: Tensor,
    encoder: Tensor,
    rotation: Tensor,
    log_decay: Tensor | None,
    state: Tensor | None,
    length: int,
    fused: bool,
    rounded_v: Tensor | None,
) -> list[Tensor]:
    """From v [B, chunks, C, D] to a, the last ρ, and what the backward pass reads.

    The encoder reads `rounded_v` if there is one. Attention always reads v.
    """
    steps = get_steps(fused)
    values = _for_each_head(v, encoder)
    inputs = values if rounded_v is None else _for_each_head(rounded_v, encoder)
    x, q = steps.encode(inputs, encoder, rotation)
    if rounded_v is not None:
        steps.prune(x, None, *rounding.noise_floors(inputs, encoder))
    scores = steps.scores(q, log_decay)
    a = product(scores, values)
    states, last = chunk_states(steps, q, values, log_decay, state, length)
    if states.numel():
        a += _decayed(product(q, states), log_decay, _positions(q))
    return [a, v.new_empty(0) if last is None else last, values, x, q, scores, states]


@attend.register_fake
def _(
    v: Tensor, encoder: Tensor, rotation: Tensor, log_decay: Any, state: Tensor | None, *_: Any
) -> list[Tensor]:
    heads, width, n = encoder.shape
    values, x, q, scores = (
        encoder.new_empty(heads, *v.shape[:-1], last) for last in (width, n, n, v.shape[2])
    )
    scanned = state is not None or v.shape[1] > 1
    states = encoder.new_empty((heads, *v.shape[:2], n, width) if scanned else (0,))
    last = v.new_empty(0) if state is None else state.new_empty(state.shape)
    return [torch.empty_like(values, dtype=wide(x.dtype)), last, values, x, q, scores, states]


@operator
def emit(
    a: Tensor,
    x: Tensor,
    encoder_v: Tensor,
    decoder: Tensor,
    tokens: Tensor | None,
    units: Tensor | None,
    p: float,
    width: int,
    fused: bool,
) -> list[Tensor]:
    """From a and x to the output [B, chunks, C, D], and what the backward pass reads."""
    steps = get_steps(fused)
    # relu commutes with dropout's scale, which is cheapest on the small tensor.
    normed = steps.normalize(a, width, 1 / (1 - p), x.dtype)
    g = steps.gate(x, normed, encoder_v, p, tokens, units)
    return [steps.sum_heads(project(g, decoder)), normed, g]


@emit.register_fake
def _(a: Tensor, x: Tensor, *_: Any) -> list[Tensor]:
    return [a.new_empty(a.shape[1:]), x.new_empty(a.shape), x.new_empty(x.shape)]


@operator
def emit_backward(
    d_out: Tensor,
    a: Tensor,
    normed: Tensor,
    x: Tensor,
    g: Tensor,
    encoder_v: Tensor,
    decoder: Tensor,
    want_encoder_v: bool,
    want_decoder: bool,
    p: float,
    width: int,
    fused: bool,
) -> list[Tensor]:
    """Gradients of a, x, encoder_v and the decoder."""
    steps = get_steps(fused)
    d_out = d_out.to(x.dtype).contiguous()
    d_decoder = matrix_gradient(g, d_out.expand(a.shape), want_decoder)
    d_x, d_y = steps.gate_backward(d_out, decoder, x, g)
    d_a = steps.normalize_backward(project(d_y, encoder_v.mT), a, width, 1 / (1 - p))
    return [d_a, d_x, matrix_gradient(normed, d_y, want_encoder_v), d_decoder]


@emit_backward.register_fake
def _(d_out: Tensor, a: Tensor, normed: Tensor, x: Tensor, g: Tensor, *rest: Any) -> list[Tensor]:
    matrices = map(_matrix_gradient_like, rest[:2], rest[2:4])
    return [x.new_empty(a.shape), x.new_empty(x.shape), *matrices]


@operator
def attend_backward(
    d_a: Tensor,
    d_x: Tensor,
    d_last: Tensor | None,
    encoder: Tensor,
    log_decay: Tensor | None,
    want_encoder: bool,
    want_decay: bool,
    saved: list[Tensor],
    rotation: Tensor,
    length: int,
    fused: bool,
    rounded_v: Tensor | None,
) -> list[Tensor]:
    """Gradients of v, the encoder, log γ and the first ρ."""
    steps = get_steps(fused)
    values, x, q, scores, states = saved
    d_values = scores.mT @ d_a
    d_first, through_states = None, []
    # A term that was decayed by γ^age adds age · term · its gradient to log γ's gradient.
    aged = []
    if want_decay:
        aged.append(product(scores * lags(q.shape[3], q.device), values) * d_a)
    if states.numel():
        ages = _ages(q, length)
        fade, d_reads = _chunk_decay(log_decay, ages), _decayed(d_a, log_decay, ages.read)
        d_states, d_first = steps.scan(q, d_reads, fade, d_last, True)
        d_written = _decayed(product(q, d_states), log_decay, ages.write)
        d_values += d_written
        through_states = [(d_reads, states), (_decayed(values, log_decay, ages.write), d_states)]
        if want_decay and fade is not None:
            carried = (states * d_states).sum((1, 3, 4), dtype=fade.dtype)
            aged.append(product(q, states) * d_reads * ages.read)
            aged += [d_written * values * ages.write, carried * fade * ages.chunk]

    d_scores = steps.scores_backward(d_a, values, log_decay)
    d_x = steps.encode_backward(d_scores, q, through_states, d_x, x, rotation)
    d_values.flatten(1, -2).baddbmm_(d_x.flatten(1, -2), encoder.mT)
    inputs = values if rounded_v is None else _for_each_head(rounded_v, encoder)
    return [
        steps.sum_heads(d_values),
        matrix_gradient(inputs, d_x, want_encoder),
        torch.stack([term.flatten(1).sum(1) for term in aged]).sum(0) if aged else q.new_empty(0),
        q.new_empty(0) if d_first is None else d_first,
    ]


@attend_backward.register_fake
def _(
    d_a: Tensor,
    d_x: Tensor,
    d_last: Tensor | None,
    encoder: Tensor,
    log_decay: Tensor | None,
    want_encoder: bool,
    want_decay: bool,
    *_: Any,
) -> list[Tensor]:
    dtype = wide(d_a.dtype)
    return [
        d_a.new_empty(d_a.shape[1:], dtype=dtype),
        _matrix_gradient_like(encoder, want_encoder),
        d_a.new_empty(len(d_a), dtype=dtype) if want_decay else d_a.new_empty(0),
        d_a.new_empty(0) if d_last is None else d_last.new_empty(d_last.shape),
    ]
