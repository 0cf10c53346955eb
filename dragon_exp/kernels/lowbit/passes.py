"""The extra operators that `kernels.passes` needs when activations are quantized.

With saved codes a layer keeps a byte of x and a byte of y = g / x for each neuron. The backward
pass decodes them, and recomputes q, the scores and the chunks' states from the decoded x. The work
is split into operators wherever tensor parallelism must take a maximum over the ranks.
"""

from typing import Any

import torch
from torch import Tensor

from dragon_exp.kernels import passes, rounding
from dragon_exp.kernels.layer import wide
from dragon_exp.kernels.passes import operator
from dragon_exp.kernels.products import project
from dragon_exp.kernels.steps import get_steps


@operator
def gate_rounded(
    a: Tensor,
    x: Tensor,
    encoder_v: Tensor,
    tokens: Tensor | None,
    units: Tensor | None,
    p: float,
    width: int,
    levels: int,
    fused: bool,
) -> list[Tensor]:
    """The rounded norm of a, g, and each token's largest g, [B, chunks, C, 1]."""
    steps = get_steps(fused)
    normed = rounding.rounded(steps.normalize(a, width, 1 / (1 - p), a.dtype), levels).to(x.dtype)
    g = steps.gate(x, normed, encoder_v, p, tokens, units)
    steps.prune(g, x, *rounding.noise_floors(normed, encoder_v))
    return [normed, g, g.amax(-1, keepdim=True).amax(0).to(a.dtype)]


@gate_rounded.register_fake
def _(a: Tensor, x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(a.shape), x.new_empty(x.shape), a.new_empty(*a.shape[1:-1], 1)]


@operator
def decode_rounded(g: Tensor, peak: Tensor, decoder: Tensor, levels: int, fused: bool) -> Tensor:
    steps = get_steps(fused)
    return steps.sum_heads(project(steps.round_rows(g, peak, levels), decoder))


@decode_rounded.register_fake
def _(g: Tensor, peak: Tensor, decoder: Tensor, *_: Any) -> Tensor:
    return peak.new_empty(*g.shape[1:-1], decoder.shape[-1])


@operator
def decoder_gradient(g: Tensor, peak: Tensor, d_out: Tensor, levels: int, fused: bool) -> Tensor:
    inputs = get_steps(fused).round_rows(g, peak, levels)
    d_out = d_out.to(g.dtype).contiguous()
    return passes.matrix_gradient(inputs, d_out.expand(len(g), *d_out.shape), True)


@decoder_gradient.register_fake
def _(g: Tensor, peak: Tensor, d_out: Tensor, *_: Any) -> Tensor:
    return peak.new_empty(len(g), g.shape[-1], d_out.shape[-1])


@operator
def peaks(x: Tensor, g: Tensor, fused: bool) -> Tensor:
    return get_steps(fused).peaks(x, g)


@peaks.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(2, *x.shape[:-1], 1, dtype=wide(x.dtype))


@operator
def pack(x: Tensor, g: Tensor, peaks: Tensor, fused: bool) -> list[Tensor]:
    """The codes of x and of y, and their steps."""
    steps = rounding.code_steps(peaks)
    return [*get_steps(fused).pack(x, g, steps), steps]


@pack.register_fake
def _(x: Tensor, g: Tensor, peaks: Tensor, *_: Any) -> list[Tensor]:
    codes = (x.new_empty(x.shape, dtype=torch.uint8) for _ in range(2))
    return [*codes, peaks.new_empty(peaks.shape)]


@operator
def unpack(
    x_codes: Tensor, y_codes: Tensor, steps: Tensor, dtype: torch.dtype, fused: bool
) -> list[Tensor]:
    """x and g."""
    return list(get_steps(fused).unpack(x_codes, y_codes, steps, dtype))


@unpack.register_fake
def _(x_codes: Tensor, y_codes: Tensor, steps: Tensor, dtype: torch.dtype, *_: Any) -> list[Tensor]:
    return [x_codes.new_empty(x_codes.shape, dtype=dtype) for _ in range(2)]


@operator
def attend_again(
    x: Tensor,
    values: Tensor,
    rotation: Tensor,
    decay: Tensor | None,
    state: Tensor | None,
    last_q: Tensor | None,
    shifted: int,
    length: int,
    fused: bool,
) -> list[Tensor]:
    """Recompute q, the scores and the chunks' states from the decoded x."""
    steps = get_steps(fused)
    q = steps.rotate(x, rotation)
    first = None if state is None else state.to(wide(x.dtype))
    scores, states, _ = passes.scores_and_states(
        steps, q, values, decay, first, last_q, shifted, length
    )
    return [q, scores, states]


@attend_again.register_fake
def _(
    x: Tensor, values: Tensor, rotation: Tensor, decay: Any, state: Tensor | None, *_: Any
) -> list[Tensor]:
    scanned = state is not None or x.shape[2] > 1
    states = x.new_empty((*x.shape[:3], x.shape[-1], values.shape[-1]) if scanned else (0,))
    return [x.new_empty(x.shape), x.new_empty(*x.shape[:-1], x.shape[3]), states]
