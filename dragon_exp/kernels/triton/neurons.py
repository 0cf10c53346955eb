"""Triton kernels that write neuron-sized tensors: a product each, with pointwise work after it.

In `encode`, `gate` and `gate_backward` a program owns BN neurons of one head. If D fits in BK, it
loads their weights once and walks over `span` tiles of BM tokens. Otherwise it computes one tile.
"""

import math

import triton
import triton.language as tl

from dragon_exp.kernels import dropout
from dragon_exp.kernels.triton.access import add_outer, dot, load, store

FIRST_MULTIPLIER = tl.constexpr(dropout.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(dropout.SECOND_MULTIPLIER)
RADIANS = tl.constexpr(math.tau / 2**32)


@triton.jit
def load_rotation(rotation, column, n, BN: tl.constexpr):
    """The phases and steps of BN neurons, from `rotation_steps`."""
    pairs = column // 2 + tl.arange(0, BN // 2)
    both = tl.load(rotation.to(tl.pointer_type(tl.int64)) + pairs, pairs < n // 2, other=0)
    return both.to(tl.int32), (both >> 32).to(tl.int32)


@triton.jit
def cos_sin(turns):
    """Of an int32 count of 2^-32 turns, by the hardware's own instructions: good to 5e-7."""
    return tl.inline_asm_elementwise(
        "cos.approx.ftz.f32 $0, $2; sin.approx.ftz.f32 $1, $2;",
        "=&f,=f,f",
        [turns.to(tl.float32) * RADIANS],
        (tl.float32, tl.float32),
        is_pure=True,
        pack=1,
    )


@triton.jit
def _divide(a, b):
    """a / b in two instructions. `/` spends more, on subnormal numbers."""
    return tl.inline_asm_elementwise(
        "div.approx.ftz.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _add_unless_nan(a, b):
    """a + b, and 0 where b is NaN. Given `tl.where`, LLVM selects in 16 bits, at twice the cost."""
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.nan.f32 p, $2, $2; add.f32 $0, $1, $2; @p mov.f32 $0, 0.0; }",
        "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def rotated(x, t, phase, step, BACK: tl.constexpr):
    """rope of x [tokens, neurons] at positions t, or its inverse.

    A table of cosines would be as many bytes to load as x. Computing them is cheaper.
    """
    cos, sin = cos_sin(phase[None, :] + t[:, None] * step[None, :])
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    if BACK:
        turned = tl.join(even * cos + odd * sin, odd * cos - even * sin)
    else:
        turned = tl.join(even * cos - odd * sin, odd * cos + even * sin)
    return turned.reshape(x.shape)


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _streamed(
    rows, index, row, matrix, head, column, D: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PARTS: tl.constexpr, DECODER: tl.constexpr,
):  # fmt: skip
    """A tile of rows · encoder, or of rows · decoderᵀ, as 2 or 4 parts side by side.

    Finishing one part at a time takes fewer registers, so more programs run at once.
    """
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, D, BK):
        weights = load(matrix, head, column, k).T if DECODER else load(matrix, head, k, column)
        total = dot(load(rows, index, row, k), weights, total)
    left, right = _halves(total)
    if PARTS == 2:
        return left, right
    else:
        return _halves(left) + _halves(right)


@triton.jit
def _place(count, span, BM: tl.constexpr, BN: tl.constexpr):
    """This program's head, its first neuron, and its range of the `count` tokens."""
    first = tl.program_id(1) * span * BM
    return tl.program_id(2), tl.program_id(0) * BN, first, tl.minimum(first + span * BM, count)


@triton.jit
def _store_encoded(fired, x_out, q_out, phase, step, length, head, row, column):
    x, t = _relu(fired), (row + tl.arange(0, fired.shape[0])) % length
    store(x_out, head, row, column, x)
    store(q_out, head, row, column, rotated(x, t, phase, step, False))


@triton.jit(do_not_specialize=["length", "count", "span"])
def encode(
    values, encoder, x_out, q_out, rotation, n, length, count, span,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PARTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, column, first, last = _place(count, span, BM, BN)
    if D > BK:
        parts = _streamed(values, head, first, encoder, head, column, D, BM, BN, BK, PARTS, False)
        for i in tl.static_range(PARTS):
            at = column + i * BN // PARTS
            phase, step = load_rotation(rotation, at, n, BN // PARTS)
            _store_encoded(parts[i], x_out, q_out, phase, step, length, head, first, at)
    else:
        held = load(encoder, head, 0, column)
        phase, step = load_rotation(rotation, column, n, BN)
        for row in tl.range(first, last, BM, num_stages=STAGES):
            fired = dot(load(values, head, row, 0), held, None)
            _store_encoded(fired, x_out, q_out, phase, step, length, head, row, column)


@triton.jit
def _shifted(keys):
    """Dropout keys after the hash's first shift: see `dropout.keep_mask`."""
    keys = keys.to(tl.uint32, bitcast=True)
    return keys ^ (keys >> 16)


@triton.jit
def _unit_keys(units, head, column, n, BN: tl.constexpr):
    neurons = column + tl.arange(0, BN)
    return 0 if units is None else _shifted(tl.load(units + head * n + neurons, neurons < n, 0))


@triton.jit
def _store_gated(x, y, g_out, tokens, unit_keys, threshold, head, row, column):
    if tokens is not None:
        token_keys, least = load(tokens, 0, 0, row).reshape(x.shape[0]), threshold.to(tl.uint32)
        mixed = (_shifted(token_keys)[:, None] ^ unit_keys[None, :]) * FIRST_MULTIPLIER
        mixed = (mixed ^ (mixed >> 15)) * SECOND_MULTIPLIER
        y = tl.where((mixed ^ (least >> 16)) >= least, y, -1.0)
    store(g_out, head, row, column, _relu(x.to(tl.float32) * y))


@triton.jit(do_not_specialize=["threshold", "count", "span"])
def gate(
    a, encoder_v, x_in, g_out, tokens, units, threshold, n, count, span,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PARTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, column, first, last = _place(count, span, BM, BN)
    if D > BK:
        parts = _streamed(a, head, first, encoder_v, head, column, D, BM, BN, BK, PARTS, False)
        for i in tl.static_range(PARTS):
            at = column + i * BN // PARTS
            x, keys = load(x_in, head, first, at), _unit_keys(units, head, at, n, BN // PARTS)
            _store_gated(x, parts[i], g_out, tokens, keys, threshold, head, first, at)
    else:
        held, keys = load(encoder_v, head, 0, column), _unit_keys(units, head, column, n, BN)
        for row in tl.range(first, last, BM, num_stages=STAGES):
            x, y = load(x_in, head, row, column), dot(load(a, head, row, 0), held, None)
            _store_gated(x, y, g_out, tokens, keys, threshold, head, row, column)


@triton.jit
def _store_gate_gradients(d_g, x, g, d_x_out, d_y_out, head, row, column):
    x, g = x.to(tl.float32), g.to(tl.float32)
    store(d_y_out, head, row, column, d_g * tl.where(g > 0, x, 0.0))
    # 0 / 0 marks the units that x's relu shut, which spares `encode_backward` a pass over x.
    store(d_x_out, head, row, column, d_g * _divide(g, x))


@triton.jit(do_not_specialize=["count", "span"])
def gate_backward(
    d_out, decoder, x_in, g_in, d_x_out, d_y_out, d_decoder, n, count, span,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PARTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`d_decoder` [spans, H, n, D] gets each span's part of gᵀ · d_out, which needs no load."""
    head, column, first, last = _place(count, span, BM, BN)
    if D > BK:
        parts = _streamed(d_out, 0, first, decoder, head, column, D, BM, BN, BK, PARTS, True)
        for i in tl.static_range(PARTS):
            at = column + i * BN // PARTS
            x, g = load(x_in, head, first, at), load(g_in, head, first, at)
            _store_gate_gradients(parts[i], x, g, d_x_out, d_y_out, head, first, at)
    else:
        held, total = load(decoder, head, column, 0), tl.zeros((BN, BK), tl.float32)
        for row in tl.range(first, last, BM, num_stages=STAGES):
            d = load(d_out, 0, row, 0)
            x, g = load(x_in, head, row, column), load(g_in, head, row, column)
            # Transposed, since Hopper's products take under 64 columns but not rows.
            d_g = dot(held, d.T, None).T
            if d_decoder is not None:
                total = dot(g.T, d, total)
            _store_gate_gradients(d_g, x, g, d_x_out, d_y_out, head, row, column)
        if d_decoder is not None:
            neurons, columns = column + tl.arange(0, BN)[:, None], tl.arange(0, BK)[None, :]
            part = (tl.program_id(1) * tl.num_programs(2) + head).to(tl.int64)
            inside = (neurons < n) & (columns < D)
            tl.store(d_decoder + (part * n + neurons) * D + columns, total, inside)


@triton.jit
def _finish(d_q, d_x_in, d_x_out, rotation, n, chunk, row, column, t):
    phase, step = load_rotation(rotation, column, n, d_q.shape[1])
    d_x = load(d_x_in, chunk, row, column).to(tl.float32)
    turned = rotated(d_q, t, phase, step, True)
    store(d_x_out, chunk, row, column, _add_unless_nan(turned, d_x))


@triton.jit(do_not_specialize=["chunks", "count"])
def encode_backward(
    d_scores, q, d_reads, states, written, d_states, by_token, by_neuron, d_x_in, d_x_out,
    rotation, n, C, chunks, count,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Programs share the `count` tiles in turn. Each loads its next while it finishes one."""
    down, across = tl.cdiv(C, BM), tl.cdiv(n, BN)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=states is None):
        row, column, chunk = tile % down * BM, tile // down % across * BN, tile // (down * across)
        d_q = tl.zeros((BM, BN), tl.float32)
        for k in range(0, C, BK):
            d_q = dot(load(d_scores, chunk, row, k), load(q, chunk, k, column), d_q)
        if states is not None:
            for k in range(0, D, BK):
                d_q = dot(load(d_reads, chunk, row, k), load(states, chunk, column, k).T, d_q)
            for k in range(0, D, BK):
                d_q = dot(load(written, chunk, row, k), load(d_states, chunk, column, k).T, d_q)
        if by_token is not None:
            d_q = add_outer(by_token, by_neuron, chunk, row, column, d_q)
        t = chunk % chunks * C + row + tl.arange(0, BM)
        # Half a tile at a time needs half the shared memory.
        left, right = _halves(d_q)
        _finish(left, d_x_in, d_x_out, rotation, n, chunk, row, column, t)
        _finish(right, d_x_in, d_x_out, rotation, n, chunk, row, column + BN // 2, t)
