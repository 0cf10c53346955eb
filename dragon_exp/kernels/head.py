"""The output head and its cross-entropy together, so that all the logits never exist at once.

The tokens go in chunks. A chunk's logits turn into their own gradient in place, and that goes
through the head at once. So the forward pass does all the work, and the backward pass only scales.
"""

from typing import Any

import torch
from torch import Tensor

from dragon_exp.kernels.executors import choose_executor
from dragon_exp.kernels.layer import product_dtype, wide
from dragon_exp.kernels.passes import operator
from dragon_exp.kernels.products import add_product_, matmul
from dragon_exp.kernels.steps import get_steps

LEAST_VOCABULARY = 1024  # under this, the logits are no larger than a layer's activations
CHUNK_LOGITS = {"cuda": 2**28, "other": 2**23}
LEAST_ROWS = 128  # a chunk's number of tokens is a multiple of this
ALIGNMENT = 64  # cuBLAS is several times slower on a vocabulary that is no multiple of 8


def summed_cross_entropy(stream: Tensor, matrix: Tensor, targets: Tensor) -> Tensor:
    """The loss of the logits stream [..., D] · matrix [D, vocab], summed over the targets [...].

    A negative target does not count. The products are in autocast's dtype, and the sums in fp32.
    """
    dtype = product_dtype(matrix)
    fused = dtype != torch.float64 and choose_executor("auto", stream.device) == "fused"
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in (stream, matrix)]
    return _Loss.apply(stream.flatten(0, -2), matrix.T, targets.flatten(), dtype, fused, *wanted)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, weight: Tensor, *options: Any) -> Tensor:
        total, d_stream, d_weight = head_loss(stream, weight, *options)
        ctx.save_for_backward(d_stream, d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("The head and its loss together have no second derivative.")
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return *(d * d_total if wanted else None for d, wanted in pairs), *[None] * 5


@operator
def head_loss(
    stream: Tensor,
    weight: Tensor,
    targets: Tensor,
    dtype: torch.dtype,
    fused: bool,
    want_stream: bool,
    want_weight: bool,
) -> list[Tensor]:
    """The summed loss of stream [N, D] and weight [vocab, D], and the wanted gradients of it."""
    vocab, counts = len(weight), (targets >= 0)[:, None]
    x, targets = stream.to(dtype) * counts, targets.clamp(min=0)
    cast = _cast_and_padded(weight, dtype, ALIGNMENT if stream.is_cuda else 1)
    total, d_stream, d_weight = _results(stream, cast, dtype, want_stream, want_weight)
    most = CHUNK_LOGITS["cuda" if stream.is_cuda else "other"]
    size = max(1, most // (len(cast) * LEAST_ROWS)) * LEAST_ROWS
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        logits = matmul(x[None, rows], cast.T[None])[0]
        losses = get_steps(fused).cross_entropy_(
            logits, targets[rows], vocab, want_stream or want_weight
        )
        total += (losses * counts[rows, 0]).sum()
        if want_stream:
            torch.mul(matmul(logits[None], cast[None])[0], counts[rows], out=d_stream[rows])
        if want_weight:
            add_product_(d_weight[None], logits.T[None], x[None, rows])
        del logits  # or two chunks would exist at once
    return [total, d_stream, d_weight[:vocab]]


@head_loss.register_fake
def _(stream: Tensor, weight: Tensor, _: Any, dtype: Any, __: bool, *wanted: bool) -> list[Tensor]:
    return _results(stream, weight, dtype, *wanted)


def _results(
    stream: Tensor, weight: Tensor, dtype: torch.dtype, want_stream: bool, want_weight: bool
) -> list[Tensor]:
    shapes = (), stream.shape if want_stream else (0,), weight.shape if want_weight else (0,)
    return [stream.new_zeros(shape, dtype=wide(dtype)) for shape in shapes]


def _cast_and_padded(weight: Tensor, dtype: torch.dtype, multiple: int) -> Tensor:
    if not (missing := -len(weight) % multiple):
        return weight.to(dtype)
    padded = weight.new_zeros(len(weight) + missing, weight.shape[1], dtype=dtype)
    padded[: len(weight)] = weight
    return padded
