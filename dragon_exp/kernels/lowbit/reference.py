"""`reference.neurons` with rounded inputs, and with the gradient that saved codes give.

That gradient is the layer's own, taken at the decoded x and y. Autograd finds it here by running
the layer twice, so this is an oracle for `lowbit.passes` and saves no memory.
"""

import torch
from torch import Tensor

from dragon_exp.kernels import rounding as lowbit
from dragon_exp.kernels.dropout import keep_mask
from dragon_exp.kernels.layer import Attention, Layer, norm, rope
from dragon_exp.kernels.rounding import straight_through


def neurons(
    attend: Attention, v: Tensor, layer: Layer, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    assert layer.lowbit is not None
    levels, coded, largest = layer.lowbit
    v = v[:, None]
    x = _fire(v, layer.encoder, levels)
    a, after = attend(rope(x, layer.rotation), v, layer.log_decay, state)
    if coded:
        saved_x = straight_through(x, _recoded(x, layer))
        near_a, near_after = attend(rope(saved_x, layer.rotation), v, layer.log_decay, state)
        a = straight_through(near_a, a)
        if after is not None and near_after is not None:
            after = straight_through(near_after, after)
    if layer.sum_over_head is not None:
        a = layer.sum_over_head(a)
    y = _fire(norm(a), layer.encoder_v, levels)
    if layer.see is not None:
        layer.see(x, x * y)
    if layer.dropout is not None:
        p, tokens, units = layer.dropout
        y = y * keep_mask(p, tokens[:, None, :, None], units[:, None, :]) / (1 - p)

    g = (x * y).transpose(1, 2).flatten(2)
    peak = largest(lowbit.row_peaks(g)) * (1 - lowbit.NUDGE) if levels else None
    out = _input(g, levels, peak) @ layer.decoder
    if coded:
        saved_y = straight_through(y, _recoded(y * (x > 0), layer))
        saved_g = (saved_x * saved_y).transpose(1, 2).flatten(2)
        out = straight_through(_input(saved_g, levels, peak) @ layer.decoder, out)
    return out, after


def _input(x: Tensor, levels: int, peak: Tensor | None = None) -> Tensor:
    return straight_through(x, lowbit.rounded(x, levels, peak)) if levels else x


def _fire(inputs: Tensor, matrices: Tensor, levels: int) -> Tensor:
    """relu(inputs · matrices), [B, H, T, n]."""
    inputs = _input(inputs, levels)
    fired = torch.relu(inputs @ matrices)
    if not levels:
        return fired
    rows, columns = lowbit.noise_floors(inputs, matrices)
    return fired * (fired >= rows * columns[:, None])


def _recoded(x: Tensor, layer: Layer) -> Tensor:
    assert layer.lowbit is not None
    peaks = lowbit.row_peaks(x)
    step = lowbit.code_steps(layer.lowbit.largest(peaks) if layer.sum_over_head else peaks)
    return lowbit.from_codes(lowbit.to_codes(x, step), step)
