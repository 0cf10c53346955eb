"""The `chunked` and `fused` executors: cut tokens into chunks, and pad them for the passes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dragon_exp.kernels import decays, delta
from dragon_exp.kernels.function import ChunkedNeurons, Settings
from dragon_exp.kernels.layer import Operands, round_matrices, wide
from dragon_exp.kernels.steps import get_steps

# Triton's tile loads need every row to start on a 16-byte boundary.
ALIGNMENT = 8


def chunk_count(length: int, width: int, least_size: int) -> int:
    """How many chunks. A token costs about 2·C·n for scores, plus 6·D·n if there are several."""
    size = min(max(2 * width, least_size), 512)
    return 1 if length <= 2 * size else -(-length // size)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padded(x: Tensor, *sizes: int) -> Tensor:
    """Pad the last axes of x with zeros, up to `sizes`."""
    padding = [p for i in range(1, len(sizes) + 1) for p in (0, sizes[-i] - x.shape[-i])]
    return F.pad(x, padding) if any(p > 0 for p in padding) else x


def neurons(
    v: Tensor, operands: Operands, state: tuple[Tensor, ...] | None = None, *, fused: bool
) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    """Map v [B, T, D] to concat_heads(g) · decoder, [B, T, D], and return the state after it.

    The state is ρ [B, H, n, D] and, if the model has shifted heads, the last token's q
    [B, H, n, 1], and with the delta rule its read [B, H, 1, D]. Given None, it starts from zero and
    None is returned.
    """
    if operands.gate is not None and operands.log_decay is not None:
        raise ValueError("A layer has a gate or a log_decay, not both.")
    if operands.shifted and state is not None and len(state) < 2:
        raise ValueError("With shifted heads, the state is ρ and the last token's q.")
    if operands.rate is not None and (
        operands.gate is None or operands.lowbit or operands.sum_over_head
    ):
        raise ValueError("The delta rule needs a gate, whole heads and unquantized activations.")
    rows, length, width = v.shape
    heads, _, n = operands.encoder.shape
    rounded = operands.rounded or round_matrices(
        operands.encoder, operands.encoder_v, operands.decoder
    )
    decay = operands.log_decay
    if decay is not None:
        decay = decay.to(wide(rounded[0].dtype)).contiguous()

    if length == 1 and state is not None and operands.lowbit is None and _is_inference(operands):
        before = tuple(part.contiguous() for part in state)
        after = before if operands.in_place else tuple(map(torch.empty_like, before))
        encoder, encoder_v, decoder = rounded
        operands = operands._replace(
            encoder=encoder, encoder_v=encoder_v, decoder=decoder, log_decay=decay
        )
        with torch.autocast(v.device.type, enabled=False):
            steps = get_steps(fused)
            token = steps.token if operands.rate is None else partial(delta.token, steps)
            out = token(v[:, 0], operands, before, after)
        return out[:, None].to(v.dtype), after

    # Padding changes nothing: a zero token or neuron has x = 0, and the norm is told the width.
    multiple = ALIGNMENT if fused else 1
    # The delta rule solves its chunks one after another, and small ones would leave a GPU idle.
    chunks = chunk_count(length, width, 256 if fused and operands.rate is not None else 128)
    size = _round_up(-(-length // chunks), multiple)
    full_width, full_n = _round_up(width, multiple), _round_up(n, multiple)

    def shaped(encoder: Tensor, encoder_v: Tensor, decoder: Tensor) -> tuple[Tensor, ...]:
        encoders = (_padded(matrix, full_width, full_n) for matrix in (encoder, encoder_v))
        return *encoders, _padded(decoder.unflatten(0, (heads, n)), full_n, full_width)

    p, tokens, units = 0.0, None, None
    if operands.dropout is not None:
        p = operands.dropout.p
        tokens = _padded(operands.dropout.token_keys, chunks * size).contiguous()
        units = _padded(operands.dropout.unit_keys, full_n).contiguous()

    if operands.gate is not None:
        decay = decays.clock(_padded(operands.gate, chunks * size).unflatten(2, (chunks, size)))
    sizes = [(n, width), (n, 1), (1, width)]
    full_sizes = [(full_n, full_width), (full_n, 1), (1, full_width)]
    first = [_padded(part, *full_sizes[i]) for i, part in enumerate(state or ())]
    function: Any = ChunkedNeurons
    rest = [*first, None, None][:2]
    if operands.rate is not None:
        rate = _padded(operands.rate, chunks * size).clamp(min=delta.LEAST_RATE)
        function, rest = delta.DeltaNeurons, [rate, *first, None, None, None][:4]

    out, *last = function.apply(
        _padded(v, chunks * size, full_width).unflatten(1, (chunks, size)),
        *shaped(operands.encoder, operands.encoder_v, operands.decoder),
        decay,
        *rest,
        (*shaped(*rounded), operands.rotation, tokens, units),
        Settings(
            length, width, operands.shifted, p, fused, operands.sum_over_head, operands.lowbit
        ),
    )
    out = _trimmed(out.view(rows, chunks * size, full_width), length, width).to(v.dtype)
    if state is None:
        return out, None
    return out, tuple([_trimmed(last[i], *sizes[i]) for i in range(len(state))])


def _trimmed(x: Tensor, height: int, width: int) -> Tensor:
    # Even a slice of everything costs a copy in the backward pass.
    return x if x.shape[-2:] == (height, width) else x[..., :height, :width]


def _is_inference(operands: Operands) -> bool:
    return operands.dropout is None and not (
        torch.is_grad_enabled() or torch.compiler.is_compiling()
    )
