"""The arithmetic of low-bit activations, which every executor shares.

With quantized weights and inputs, products are whole multiples of one step, so they often land
exactly on zero or on a rounding boundary. If float error picked the side, the gradient would depend
on the order of a sum, and so on the layout. NOISE and NUDGE break those ties.
"""

import torch
from torch import Tensor

from dragon_exp.kernels.layer import wide

LEVELS = {"int8": 127, "int4": 7}  # codes on each side of zero
CODES = 255  # positive codes of a saved neuron
NOISE = 2.0**-15  # as a fraction of peak input × peak weight: half a step of int8 × int8
NUDGE = 2.0**-18


def straight_through(x: Tensor, value: Tensor) -> Tensor:
    """Exactly `value`, whose gradient goes to x."""
    return value.detach().to(x.dtype) + (x - x.detach())


def row_peaks(x: Tensor) -> Tensor:
    """The largest magnitude along the last axis, [..., 1]."""
    return x.detach().abs().amax(-1, keepdim=True).to(wide(x.dtype))


def rounded(x: Tensor, levels: int, peak: Tensor | None = None) -> Tensor:
    """Round x to `levels` steps on each side of zero, up to `peak` (default: each row's)."""
    step = _nonzero((row_peaks(x) if peak is None else peak) / levels)
    return (x.detach() / step).round_().clamp_(-levels, levels).mul_(step)


def noise_floors(inputs: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Factors for rows [..., 1] and neurons [H, n]. A result under their product counts as 0."""
    columns = torch.linalg.vector_norm(matrices.detach(), torch.inf, dim=1)
    return NOISE * row_peaks(inputs), columns.to(wide(columns.dtype))


def code_steps(peaks: Tensor) -> Tensor:
    """The width of a code, for rows of neurons with these peaks."""
    return _nonzero(peaks * ((1 + NUDGE) / CODES))


def to_codes(x: Tensor, step: Tensor) -> Tensor:
    """Code k holds ((k - 1) · step, k · step]. Only zero gets 0, so a relu's mask survives."""
    return (x.detach() / step).ceil_().to(torch.uint8)


def from_codes(codes: Tensor, step: Tensor) -> Tensor:
    """The middle of each code's interval."""
    return codes.to(step.dtype).sub_(0.5).relu_().mul_(step)


def _nonzero(step: Tensor) -> Tensor:
    return step.clamp(min=torch.finfo(torch.float32).tiny)
