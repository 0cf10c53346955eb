"""Quantization-aware weights: the values that a layer computes with, given the fp32 masters.

Ternary weights are those of BitNet b1.58 (Ma et al., arXiv 2402.17764). Every matrix is viewed as
[heads, inputs, outputs] here, and may be only a rank's share of the whole.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dragon_exp.kernels import rounding
from dragon_exp.kernels.layer import LowBit, Matrices, wide
from dragon_exp.models.contracts import Share
from dragon_exp.models.dragon.lowbit.config import MATRICES, MEAN_SCALED, QuantConfig

LEVELS = {"ternary": 1, "binary": 1, **rounding.LEVELS}


class Quantized(NamedTuple):
    codes: Tensor  # whole numbers from -levels to levels, in the masters' dtype
    scales: Tensor  # the value of the largest code; it broadcasts over the codes
    levels: int

    def values(self) -> Tensor:
        return (self.codes / self.levels).mul_(self.scales)


def quantize(name: str, master: Tensor, quant: QuantConfig, share: Share) -> Quantized:
    """This rank's codes of a matrix. The scales are those of the whole, unsplit matrix."""
    kind = quant.formats[name]
    w = master.detach().to(wide(master.dtype))
    if name == "decoder":
        w = w.unflatten(0, (len(share.heads), -1))
    if kind in MEAN_SCALED:
        scales = _mean_magnitudes(w, quant.scale == "head", share)
    else:
        scales = w.abs().amax(1, keepdim=True)
        if name == "decoder":  # an output unit reads every neuron of every head
            scales = share.largest(scales.amax(0, keepdim=True))
    if kind == "binary":
        return Quantized((w >= 0).to(w.dtype).mul_(2).sub_(1), scales, 1)
    levels = LEVELS[kind]
    codes = (w / scales.clamp(min=torch.finfo(w.dtype).tiny)).mul_(levels)
    return Quantized(codes.round_().clamp_(-levels, levels), scales, levels)


def _mean_magnitudes(w: Tensor, per_head: bool, share: Share) -> Tensor:
    # Summed in fp64, the mean rounds to the same fp32 in any order, and so on every layout.
    dtype = w.dtype if w.device.type == "mps" else torch.float64  # MPS has no fp64
    sums = torch.stack([head.abs().sum(dtype=dtype) for head in w])
    parts = torch.stack((sums, torch.full_like(sums, w[0].numel())))
    if not per_head:
        parts = share.total(parts.sum(1, keepdim=True))
    elif share.sum_over_head is not None:
        parts = share.total(parts)
    return (parts[0] / parts[1]).to(w.dtype).view(-1, 1, 1)


def quantized_matrices(masters: Matrices, quant: QuantConfig, share: Share) -> Matrices:
    """Each matrix in its format. Gradients pass straight through to the masters."""
    matrices = list(masters)
    for index, (name, master) in enumerate(zip(MATRICES, masters, strict=True)):
        if name in quant.formats:
            values = quantize(name, master, quant, share).values()
            matrices[index] = rounding.straight_through(master, values.view_as(master))
    return matrices[0], matrices[1], matrices[2]


def layer_options(quant: QuantConfig, share: Share) -> LowBit | None:
    """How the executors must quantize activations, or None if they need not."""
    levels = rounding.LEVELS.get(quant.activations, 0)
    coded = quant.saved == "int8" and torch.is_grad_enabled()
    return LowBit(levels, coded, share.largest) if levels or coded else None
