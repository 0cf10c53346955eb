"""The Triton kernel of `kernels/head.py`. A program takes one token's logits."""

import triton
import triton.language as tl


@triton.jit
def cross_entropy(
    logits, targets, losses, vocab, padded, GRADIENT: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * padded
    target = tl.load(targets + row)
    # Each lane keeps its own sum, so one reduction serves the whole row.
    peaks, sums = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, padded, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        # A mask by `padded`, which is aligned, allows wide loads.
        x = tl.load(logits + columns, columns < padded, other=0.0).to(tl.float32)
        x = tl.where(columns < vocab, x, -float("inf"))
        ratio = tl.exp(-tl.abs(x - peaks))
        sums = tl.where(x > peaks, sums * ratio + 1, sums + ratio)
        peaks = tl.maximum(peaks, x)
    peak = tl.max(peaks, 0)
    log_sum = tl.log(tl.sum(sums * tl.exp(peaks - peak), 0))
    chosen = tl.load(logits + target, target < vocab, other=float("nan")).to(tl.float32)
    tl.store(losses + row, log_sum - (chosen - peak))
    if GRADIENT:
        tl.debug_barrier()  # every warp must have read the target's logit
        for first in range(0, padded, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, columns < padded, other=0.0).to(tl.float32)
            gradient = tl.exp(x - peak - log_sum) - (columns == target).to(tl.float32)
            tl.store(logits + columns, tl.where(columns < vocab, gradient, 0.0), columns < padded)
