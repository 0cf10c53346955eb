"""`reference.neurons` with quantized inputs and with activations saved as 8-bit codes.

With saved codes, the gradient is the layer's usual one, evaluated at the decoded x and y. This file
gets it from autograd by running the layer twice. It is the oracle for `lowbit.passes`, and saves no
memory.
"""

import torch
from torch import Tensor

from dragon_exp.kernels import rounding
from dragon_exp.kernels.dropout import keep_mask
from dragon_exp.kernels.layer import Attention, Operands, norm, rope
from dragon_exp.kernels.rounding import straight_through


def neurons(
    attend: Attention, v: Tensor, layer: Operands, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    assert layer.lowbit is not None
    levels, coded, largest = layer.lowbit
    v = v[:, None]
    x = _activate(v, layer.encoder, levels)
    a, after = attend(rope(x, layer.rotation), v, layer.log_decay, state)
    if coded:
        saved_x = straight_through(x, _recoded(x, layer))
        near_a, near_after = attend(rope(saved_x, layer.rotation), v, layer.log_decay, state)
        a = straight_through(near_a, a)
        if after is not None and near_after is not None:
            after = straight_through(near_after, after)
    if layer.sum_over_head is not None:
        a = layer.sum_over_head(a)
    y = _activate(norm(a), layer.encoder_v, levels)
    if layer.observe is not None:
        layer.observe(x, x * y)
    if layer.dropout is not None:
        p, tokens, units = layer.dropout
        y = y * keep_mask(p, tokens[:, None, :, None], units[:, None, :]) / (1 - p)

    g = (x * y).transpose(1, 2).flatten(2)
    peak = largest(rounding.row_peaks(g)) * (1 - rounding.NUDGE) if levels else None
    out = _input(g, levels, peak) @ layer.decoder
    if coded:
        saved_y = straight_through(y, _recoded(y * (x > 0), layer))
        saved_g = (saved_x * saved_y).transpose(1, 2).flatten(2)
        out = straight_through(_input(saved_g, levels, peak) @ layer.decoder, out)
    return out, after


def _input(x: Tensor, levels: int, peak: Tensor | None = None) -> Tensor:
    return straight_through(x, rounding.rounded(x, levels, peak)) if levels else x


def _activate(inputs: Tensor, matrices: Tensor, levels: int) -> Tensor:
    """relu(inputs · matrices), [B, H, T, n]."""
    inputs = _input(inputs, levels)
    fired = torch.relu(inputs @ matrices)
    if not levels:
        return fired
    rows, columns = rounding.noise_floors(inputs, matrices)
    return fired * (fired >= rows * columns[:, None])


def _recoded(x: Tensor, layer: Operands) -> Tensor:
    assert layer.lowbit is not None
    peaks = rounding.row_peaks(x)
    step = rounding.code_steps(layer.lowbit.largest(peaks) if layer.sum_over_head else peaks)
    return rounding.from_codes(rounding.to_codes(x, step), step)
