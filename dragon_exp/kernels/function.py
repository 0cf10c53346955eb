"""The autograd function of `chunked` and `fused`: it runs the passes and saves their tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dragon_exp.kernels import passes, rounding
from dragon_exp.kernels.layer import LowBit
from dragon_exp.kernels.lowbit import passes as lowbit_passes

_UNQUANTIZED = LowBit(0, False, lambda peak: peak)


class Settings(NamedTuple):
    length: int  # T and D before padding
    width: int
    shifted: int
    p: float
    fused: bool
    sum_over_head: Callable[[Tensor], Tensor] | None
    lowbit: LowBit | None


class ChunkedNeurons(torch.autograd.Function):
    """Computes with the cast matrices, and gives full-precision gradients to the originals.

    The branches on `levels` and `coded` are only for low-bit activations.
    """

    @staticmethod
    def forward(
        ctx: Any,
        v: Tensor,
        encoder: Tensor,
        encoder_v: Tensor,
        decoder: Tensor,
        decay: Tensor | None,
        state: Tensor | None,
        last_q: Tensor | None,
        constants: tuple[Any, ...],
        settings: Settings,
    ) -> tuple[Tensor, Tensor, Tensor]:
        encoder, encoder_v, decoder, rotation, tokens, units = constants
        length, width, shifted, p, fused, sum_over_head, quantized = settings
        levels, coded, largest = quantized or _UNQUANTIZED
        inputs = rounding.rounded(v, levels).to(encoder.dtype) if levels else None
        a, last, next_q, values, x, *attention = passes.attend(
            v, encoder, rotation, decay, state, last_q, shifted, length, fused, inputs
        )
        if last_q is not None:  # the caller may overwrite its state before the backward pass
            last_q = last_q.to(x.dtype, copy=True)
        if coded:
            attention = [None if state is None else state.to(x.dtype, copy=True)]
        if sum_over_head is not None:
            a = sum_over_head(a)
        peak = steps = None
        if levels:
            normed, g, peak = lowbit_passes.gate_rounded(
                a, x, encoder_v, tokens, units, p, width, levels, fused
            )
            peak = largest(peak) * (1 - rounding.NUDGE)
            out = lowbit_passes.decode_rounded(g, peak, decoder, levels, fused)
        else:
            out, normed, g = passes.emit(a, x, encoder_v, decoder, tokens, units, p, width, fused)
        if coded:
            peaks = lowbit_passes.peaks(x, g, fused)
            peaks = peaks if sum_over_head is None else largest(peaks)
            x, g, steps = lowbit_passes.pack(x, g, peaks, fused)
        ctx.save_for_backward(
            encoder, encoder_v, decoder, rotation, decay, last_q, inputs, values, a, normed, peak,
            x, g, steps, *attention,
        )  # fmt: skip
        ctx.settings, ctx.stateful = settings, state is not None
        return out, last, next_q

    @staticmethod
    def backward(
        ctx: Any, d_out: Tensor, d_last: Tensor, d_next_q: Tensor
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Second derivatives need model.executor=dense.")
        encoder, encoder_v, decoder, rotation, decay, last_q, *saved = ctx.saved_tensors
        inputs, values, a, normed, peak, x, g, steps, *attention = saved
        length, width, shifted, p, fused, sum_over_head, quantized = ctx.settings
        levels, coded, _ = quantized or _UNQUANTIZED
        wanted, d_rounded = ctx.needs_input_grad, None
        if coded:
            x, g = lowbit_passes.unpack(x, g, steps, values.dtype, fused)
        if levels and wanted[3]:
            d_rounded = lowbit_passes.decoder_gradient(g, peak, d_out, levels, fused)
        want_plain = wanted[3] and not levels
        d_a, d_x, d_encoder_v, d_decoder = passes.emit_backward(
            d_out, a, normed, x, g, encoder_v, decoder, wanted[2], want_plain, p, width, fused
        )
        if sum_over_head is not None:
            d_a = sum_over_head(d_a)
        if coded:
            del g  # frees the memory for q
            attention = lowbit_passes.attend_again(
                x, values, rotation, decay, attention[0], last_q, shifted, length, fused
            )
        d_v, d_encoder, d_decay, d_state, d_last_q = passes.attend_backward(
            d_a, d_x, d_last if ctx.stateful else None, None if last_q is None else d_next_q,
            encoder, decay, wanted[1], wanted[4], [values, x, *attention], last_q, rotation,
            shifted, length, fused, inputs,
        )  # fmt: skip
        d_decoder = d_rounded if levels else d_decoder
        gradients = (d_v, d_encoder, d_encoder_v, d_decoder, d_decay, d_state, d_last_q)
        return *(d if wanted[i] else None for i, d in enumerate(gradients)), None, None
