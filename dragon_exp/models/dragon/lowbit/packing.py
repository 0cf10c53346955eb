"""Quantized matrices as bytes, for an export, and back.

A matrix NAME becomes `NAME.codes` and `NAME.scales`. The codes are uint8: the matrix's elements in
row-major order, each byte filled from its lowest bits, each code stored plus its format's levels
(binary: 0 for -1 and 1 for +1). The fp32 scales broadcast over [heads, inputs, outputs].
"""

import math
from collections.abc import Mapping
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from dragon_exp.config.schema import ModelConfig
from dragon_exp.errors import UsageError
from dragon_exp.models.contracts import Share
from dragon_exp.models.dragon.lowbit.config import MEAN_SCALED
from dragon_exp.models.dragon.lowbit.weights import LEVELS, Quantized, quantize

BITS = {"ternary": 2, "binary": 1, "int8": 8, "int4": 4}


def formats_of(config: ModelConfig | None) -> dict[str, str]:
    """The format of each quantized matrix of any model."""
    return config.quant.formats if config and config.quant else {}


def packed_bytes(config: ModelConfig, name: str) -> int:
    codes, scales = _packed_shapes(config, name)
    return math.prod(codes) + 4 * math.prod(scales)


def pack_weights(config: ModelConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with codes and scales in place of each quantized matrix."""
    packed = dict(weights)
    for name, kind in formats_of(config).items():
        codes, packed[f"{name}.scales"], levels = _quantized(config, name, packed.pop(name))
        unsigned = codes > 0 if kind == "binary" else codes + levels
        packed[f"{name}.codes"] = _to_bytes(unsigned.to(torch.uint8).flatten(), BITS[kind])
    return packed


def effective_weights(config: ModelConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with each quantized matrix's dequantized values in place of its master."""
    found = dict(weights)
    for name in formats_of(config):
        found[name] = _quantized(config, name, found[name]).values().view_as(found[name])
    return found


def unpack_weights(
    config: ModelConfig,
    packed: Mapping[str, Tensor],
    source: object,
    into: ModelConfig | None = None,
) -> dict[str, Tensor]:
    """Master weights that quantize to exactly the stored codes and scales.

    `into` is the model that will load them. A matrix that is not ternary there gets its dequantized
    values.
    """
    weights = dict(packed)
    for name, kind in formats_of(config).items():
        data, scales = (
            weights.pop(f"{name}.{part}", torch.empty(0)) for part in ("codes", "scales")
        )
        found = (data.shape, scales.shape), (data.dtype, scales.dtype)
        if found != (_packed_shapes(config, name), (torch.uint8, torch.float32)):
            raise UsageError(f"{source} is damaged: its {name} is not packed as its config says.")
        shape, levels = _shape(config, name), LEVELS[kind]
        unsigned = _from_bytes(data, BITS[kind])[: math.prod(shape)].view(shape).float()
        codes = unsigned * 2 - 1 if kind == "binary" else unsigned - levels
        if kind == "ternary" and formats_of(into or config).get(name) == "ternary":
            master = _ternary_masters(codes, scales)
        else:
            master = Quantized(codes, scales, levels).values()
        weights[name] = master.flatten(0, 1) if name == "decoder" else master
    return weights


def _ternary_masters(codes: Tensor, scales: Tensor) -> Tensor:
    """Weights with the signs of `codes`, whose mean magnitude is exactly the scale.

    The dequantized values would not do, since their zeros lower the mean. So the nonzero weights
    share the whole sum, rounded down, and the first of them also takes the remainder.
    """
    parts = codes.view(len(scales), -1)
    for part, scale in zip(parts, scales.flatten().tolist(), strict=True):
        if count := int(part.count_nonzero()):
            total, first = scale * len(part), part.abs().argmax()
            each = torch.tensor(total / count).nextafter(torch.tensor(0.0)).item()
            sign = part[first].item()
            part.mul_(each)[first] = sign * (total - each * (count - 1))
    return codes


def _quantized(config: ModelConfig, name: str, master: Tensor) -> Quantized:
    heads, _, n = _shape(config, "encoder")
    everything = Share(range(heads), range(n))
    return quantize(name, master.float(), config.quant, everything)


def _shape(config: ModelConfig, name: str) -> tuple[int, int, int]:
    """[heads, inputs, outputs]"""
    (heads, n), width = cast(tuple[int, int], config.neuron_shape()), cast(int, config.n_embd)
    return (heads, n, width) if name == "decoder" else (heads, width, n)


def _packed_shapes(config: ModelConfig, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of a matrix's codes and of its scales."""
    kind, (heads, inputs, outputs) = config.quant.formats[name], _shape(config, name)
    codes = (-(-heads * inputs * outputs * BITS[kind] // 8),)
    if kind in MEAN_SCALED:
        return codes, (heads if config.quant.scale == "head" else 1, 1, 1)
    return codes, (1 if name == "decoder" else heads, 1, outputs)


def _shifts(bits: int) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8)


def _to_bytes(codes: Tensor, bits: int) -> Tensor:
    each = 8 // bits
    grouped = F.pad(codes, (0, -len(codes) % each)).view(-1, each)
    return (grouped << _shifts(bits)).sum(1, dtype=torch.uint8)


def _from_bytes(data: Tensor, bits: int) -> Tensor:
    return ((data[:, None] >> _shifts(bits)) & (2**bits - 1)).flatten()
