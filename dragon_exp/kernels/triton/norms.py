"""Triton kernels on the residual stream. A norm's program takes BM rows of [count, D]."""

import triton
import triton.language as tl

from dragon_exp.kernels.layer import NORM_EPS

EPS = tl.constexpr(NORM_EPS)


@triton.jit
def _place(count, D, width, BM: tl.constexpr, BD: tl.constexpr):
    """The tile's offsets, which of them exist, and which columns are not padding."""
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    columns = tl.arange(0, BD)[None, :]
    return rows * D + columns, (rows < count) & (columns < D), columns < width


@triton.jit
def _load(tensor, offsets, inside):
    return tl.load(tensor + offsets, inside, other=0.0).to(tl.float32)


@triton.jit
def norm(x, real, width):
    """norm(x) and 1 / its deviation, over the last axis. x is 0 where it is not `real`."""
    centred = tl.where(real, x - tl.sum(x, -1, keep_dims=True) / width, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, -1, keep_dims=True) / width + EPS)
    return centred * rstd, rstd


@triton.jit
def _norm_backward(d, normed, rstd, real, width):
    along = tl.sum(d * normed, 1, keep_dims=True) * normed
    return tl.where(real, (d - (tl.sum(d, 1, keep_dims=True) + along) / width) * rstd, 0.0)


@triton.jit
def normalize(a, out, scale, count, D, width, BM: tl.constexpr, BD: tl.constexpr):
    offsets, inside, real = _place(count, D, width, BM, BD)
    normed, _ = norm(_load(a, offsets, inside), real, width)
    tl.store(out + offsets, normed * scale, inside)


@triton.jit
def normalize_backward(
    d_normed, a, d_a, scale, count, D, width, BM: tl.constexpr, BD: tl.constexpr
):  # fmt: skip
    offsets, inside, real = _place(count, D, width, BM, BD)
    normed, rstd = norm(_load(a, offsets, inside), real, width)
    d = _load(d_normed, offsets, inside) * scale
    tl.store(d_a + offsets, _norm_backward(d, normed, rstd, real, width), inside)


@triton.jit
def residual(v, out, after, count, D, width, BM: tl.constexpr, BD: tl.constexpr):
    offsets, inside, real = _place(count, D, width, BM, BD)
    inner, _ = norm(_load(out, offsets, inside), real, width)
    outer, _ = norm(_load(v, offsets, inside) + inner, real, width)
    tl.store(after + offsets, outer, inside)


@triton.jit
def residual_backward(
    d_after, v, out, d_v, d_out, count, D, width, BM: tl.constexpr, BD: tl.constexpr
):  # fmt: skip
    offsets, inside, real = _place(count, D, width, BM, BD)
    inner, inner_rstd = norm(_load(out, offsets, inside), real, width)
    outer, outer_rstd = norm(_load(v, offsets, inside) + inner, real, width)
    d = _norm_backward(_load(d_after, offsets, inside), outer, outer_rstd, real, width)
    tl.store(d_v + offsets, d, inside)
    tl.store(d_out + offsets, _norm_backward(d, inner, inner_rstd, real, width), inside)


@triton.jit
def sum_heads(parts, out, count, H: tl.constexpr, BLOCK: tl.constexpr):
    """out = Σ_h parts[h], each of `count` elements. torch's reduction takes twice as long."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, total = offsets < count, tl.zeros((BLOCK,), tl.float32)
    for _ in tl.static_range(H):
        total += _load(parts, offsets, inside)
        parts += count
    tl.store(out + offsets, total, inside)
