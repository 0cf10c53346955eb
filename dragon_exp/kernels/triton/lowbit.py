"""Triton kernels of the low-bit steps. A program takes [BM, BN] of a contiguous [count, n] tensor.

`kernels/rounding.py` has the same arithmetic in PyTorch, with the reasons.
"""

import triton
import triton.language as tl

from dragon_exp.kernels.triton.neurons import load_rotation, rotated


@triton.jit
def _place(count, n, BM: tl.constexpr, BN: tl.constexpr):
    """The tile's rows, its first column, its offsets, and which of them exist."""
    across = tl.cdiv(n, BN)
    rows = (tl.program_id(0) // across).to(tl.int64) * BM + tl.arange(0, BM)
    first = tl.program_id(0) % across * BN
    columns = first + tl.arange(0, BN)[None, :]
    return rows, first, rows[:, None] * n + columns, (rows < count)[:, None] & (columns < n)


@triton.jit
def _load(tensor, offsets, inside):
    return tl.load(tensor + offsets, inside, other=0).to(tl.float32)


@triton.jit
def _load_rows(tensor, offsets, inside):
    """A value for each row, [BM, 1]."""
    return tl.load(tensor + offsets, inside, other=1.0)[:, None]


@triton.jit
def _factor(g, x):
    """y = g / x, where g is not 0."""
    return tl.where(g > 0, g / x, 0.0)


@triton.jit(do_not_specialize=["each", "count"])
def prune(
    fired, factor, row_floors, column_floors, each, count, n, BM: tl.constexpr, BN: tl.constexpr
):  # fmt: skip
    rows, first, offsets, inside = _place(count, n, BM, BN)
    by_head = (rows // each * n)[:, None] + first + tl.arange(0, BN)[None, :]
    floor = _load_rows(row_floors, rows, rows < count) * _load(column_floors, by_head, inside)
    if factor is not None:
        floor *= _load(factor, offsets, inside)
    x = _load(fired, offsets, inside)
    tl.store(fired + offsets, 0.0, inside & (x > 0) & (x < floor))


@triton.jit(do_not_specialize=["each", "count"])
def round_rows(g_in, peaks, g_out, levels, each, count, n, BM: tl.constexpr, BN: tl.constexpr):
    rows, _, offsets, inside = _place(count, n, BM, BN)
    step = _load_rows(peaks, rows % each, rows < count) / levels
    codes = tl.floor(_factor(_load(g_in, offsets, inside), step) + 0.5)
    tl.store(g_out + offsets, tl.minimum(codes, levels) * step, inside)


@triton.jit(do_not_specialize=["count"])
def peaks(x_in, g_in, parts, count, n, BM: tl.constexpr, BN: tl.constexpr):
    """Each tile's part of its rows' peaks, [2, count, tiles]."""
    rows, first, offsets, inside = _place(count, n, BM, BN)
    x = _load(x_in, offsets, inside)
    y = _factor(_load(g_in, offsets, inside), x)
    across = tl.cdiv(n, BN)
    parts += first // BN
    tl.store(parts + rows * across, tl.max(x, 1), rows < count)
    tl.store(parts + (rows + count) * across, tl.max(y, 1), rows < count)


@triton.jit(do_not_specialize=["count"])
def pack(x_in, g_in, steps, x_codes, y_codes, count, n, BM: tl.constexpr, BN: tl.constexpr):
    rows, _, offsets, inside = _place(count, n, BM, BN)
    x = _load(x_in, offsets, inside)
    y = _factor(_load(g_in, offsets, inside), x)
    x_step = _load_rows(steps, rows, rows < count)
    y_step = _load_rows(steps, rows + count, rows < count)
    tl.store(x_codes + offsets, tl.ceil(x / x_step).to(tl.uint8), inside)
    tl.store(y_codes + offsets, tl.ceil(y / y_step).to(tl.uint8), inside)


@triton.jit(do_not_specialize=["count"])
def unpack(x_codes, y_codes, steps, x_out, g_out, count, n, BM: tl.constexpr, BN: tl.constexpr):
    rows, _, offsets, inside = _place(count, n, BM, BN)
    x_step = _load_rows(steps, rows, rows < count)
    y_step = _load_rows(steps, rows + count, rows < count)
    x = tl.maximum(_load(x_codes, offsets, inside) - 0.5, 0.0) * x_step
    y = tl.maximum(_load(y_codes, offsets, inside) - 0.5, 0.0) * y_step
    tl.store(x_out + offsets, x, inside)
    tl.store(g_out + offsets, x * y, inside)


@triton.jit(do_not_specialize=["length", "count"])
def rotate(x_in, q_out, rotation, length, count, n, BM: tl.constexpr, BN: tl.constexpr):
    rows, first, offsets, inside = _place(count, n, BM, BN)
    phase, step = load_rotation(rotation, first, n, BN)
    t = (rows % length).to(tl.int32)
    q = rotated(_load(x_in, offsets, inside), t, phase, step, False)
    tl.store(q_out + offsets, q, inside)
