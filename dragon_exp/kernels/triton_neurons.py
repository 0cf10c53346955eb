"""Triton kernels that write neuron-sized tensors: a product each, with pointwise work after it.

Tensors come as descriptors of three axes, which read zeros past an edge, drop writes there, and
address with 64 bits. In `encode`, `gate` and `gate_backward` a program owns BN neurons of one head
and walks over `span` tiles of BM tokens, so that its weights are loaded once.
"""

import math

import triton
import triton.language as tl

from dragon_exp.kernels import dropout

FIRST_MULTIPLIER = tl.constexpr(dropout.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(dropout.SECOND_MULTIPLIER)
RADIANS = tl.constexpr(math.tau / 2**32)


@triton.jit
def load(tensor, index, row, column):
    tile = tensor.load([index, row, column])
    return tile.reshape(tile.shape[1], tile.shape[2])


@triton.jit
def store(tensor, index, row, column, tile):
    tensor.store([index, row, column], tile.to(tensor.dtype).reshape(tensor.block_shape))


@triton.jit
def dot(a, b, total):
    return tl.dot(a, b, total, input_precision="ieee")  # never tf32


@triton.jit
def _load_rotation(rotation, column, n, BN: tl.constexpr):
    """`rotation_steps` for BN neurons."""
    pairs = column // 2 + tl.arange(0, BN // 2)
    phase = tl.load(rotation + pairs, pairs < n // 2, other=0)
    return phase, tl.load(rotation + n // 2 + pairs, pairs < n // 2, other=0)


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
def _rotate(x, t, phase, step, EXACT: tl.constexpr, BACK: tl.constexpr):
    """rope of x [tokens, neurons] at positions t, or its inverse.

    A table of cosines would be as many bytes to load as x. Computing them is cheaper.
    """
    if EXACT:
        turns = ((phase[None, :] + t[:, None] * step[None, :]) >> 32).to(tl.int32)
    else:  # off by under 1e-9 radians a token, counted from this call's first
        first, each = (phase >> 32).to(tl.int32), ((step + (1 << 31)) >> 32).to(tl.int32)
        turns = first[None, :] + t[:, None] * each[None, :]
    cos, sin = cos_sin(turns)
    if BACK:
        sin = -sin
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape)


@triton.jit
def _weights(matrix, head, k, column, NEURONS_FIRST: tl.constexpr):
    """A [BK, BN] tile of an encoder, or of the transposed decoder."""
    return load(matrix, head, column, k).T if NEURONS_FIRST else load(matrix, head, k, column)


@triton.jit
def _project(
    rows, index, row, matrix, head, column, held,
    D: tl.constexpr, BM: tl.constexpr, NEURONS_FIRST: tl.constexpr, FLIP: tl.constexpr,
):  # fmt: skip
    """A tile of rows · matrix. `held` is the matrix's first tile, which is all of it if D <= BK."""
    BK: tl.constexpr = held.shape[0]
    if D <= BK:
        if FLIP:
            total = dot(held.T, load(rows, index, row, 0).T, None).T
        else:
            total = dot(load(rows, index, row, 0), held, None)
    else:
        total = tl.zeros((BM, held.shape[1]), tl.float32)
        for k in range(0, D, BK):
            weights = _weights(matrix, head, k, column, NEURONS_FIRST)
            total = dot(load(rows, index, row, k), weights, total)
    return total


@triton.jit
def _place(count, span, BM: tl.constexpr, BN: tl.constexpr):
    """This program's head, its first neuron, and its range of the `count` tokens."""
    first = tl.program_id(1) * span * BM
    return tl.program_id(2), tl.program_id(0) * BN, first, tl.minimum(first + span * BM, count)


@triton.jit
def _relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["length", "count", "span"])
def encode(
    values, encoder, x_out, q_out, rotation, n, length, count, span,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, column, first, last = _place(count, span, BM, BN)
    held = _weights(encoder, head, 0, column, False)
    phase, step = _load_rotation(rotation, column, n, BN)
    for row in tl.range(first, last, BM, num_stages=STAGES):
        x = _relu(_project(values, head, row, encoder, head, column, held, D, BM, False, FLIP))
        store(x_out, head, row, column, x)
        t = (row + tl.arange(0, BM)) % length
        store(q_out, head, row, column, _rotate(x, t, phase, step, held.dtype.is_fp32(), False))


@triton.jit
def _load_keys(keys, indices, count):
    """Dropout keys after the hash's first shift: see `dropout.keep_mask`."""
    key = tl.load(keys + indices, indices < count, other=0).to(tl.uint32, bitcast=True)
    return key ^ (key >> 16)


@triton.jit(do_not_specialize=["threshold", "count", "span"])
def gate(
    a, encoder_v, x_in, g_out, tokens, units, threshold, n, count, span,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, column, first, last = _place(count, span, BM, BN)
    held = _weights(encoder_v, head, 0, column, False)
    if tokens is not None:
        unit_keys = _load_keys(units + head * n, column + tl.arange(0, BN), n)
        least = threshold.to(tl.uint32)
    for row in tl.range(first, last, BM, num_stages=STAGES):
        x = load(x_in, head, row, column)
        y = _relu(_project(a, head, row, encoder_v, head, column, held, D, BM, False, FLIP))
        if tokens is not None:
            token_keys = _load_keys(tokens, row + tl.arange(0, BM), count)
            mixed = (token_keys[:, None] ^ unit_keys[None, :]) * FIRST_MULTIPLIER
            mixed = (mixed ^ (mixed >> 15)) * SECOND_MULTIPLIER
            y = tl.where((mixed ^ (least >> 16)) >= least, y, 0.0)
        store(g_out, head, row, column, x * y.to(x.dtype))


@triton.jit(do_not_specialize=["count", "span"])
def gate_backward(
    d_out, decoder, x_in, g_in, d_x_out, d_y_out, d_decoder, count, span,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, column, first, last = _place(count, span, BM, BN)
    held = _weights(decoder, head, 0, column, True)
    if d_decoder is not None:
        total = tl.zeros((BN, held.shape[0]), tl.float32)
    for row in tl.range(first, last, BM, num_stages=STAGES):
        x = load(x_in, head, row, column).to(tl.float32)
        g = load(g_in, head, row, column)
        if d_decoder is None:
            d_g = _project(d_out, 0, row, decoder, head, column, held, D, BM, True, FLIP)
        else:  # the kernel waits on memory, so this second product of the same tiles is free
            rows = load(d_out, 0, row, 0)
            d_g = dot(held.T, rows.T, None).T
            total = dot(g.T, rows, total)
        g = g.to(tl.float32)
        store(d_y_out, head, row, column, tl.where(g > 0, d_g * x, 0.0))
        # 0 / 0 marks the units that x's relu shut, which spares `encode_backward` a pass over x.
        store(d_x_out, head, row, column, d_g * (g / x))
    if d_decoder is not None:
        store(d_decoder, tl.program_id(1) * tl.num_programs(2) + head, column, 0, total)


@triton.jit
def _finish(d_q, d_x_in, d_x_out, rotation, n, chunk, row, column, t):
    phase, step = _load_rotation(rotation, column, n, d_q.shape[1])
    d_x = load(d_x_in, chunk, row, column)
    turned = _rotate(d_q, t, phase, step, d_x.dtype.is_fp32(), True)
    d_x = d_x.to(tl.float32)
    store(d_x_out, chunk, row, column, tl.where(d_x == d_x, turned + d_x, 0.0))


@triton.jit(do_not_specialize=["chunks", "count"])
def encode_backward(
    d_scores, q, d_reads, states, written, d_states, d_x_in, d_x_out, rotation, n, C, chunks, count,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FLAT: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(C, BM), tl.cdiv(n, BN)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLAT):
        row, column, chunk = tile % down * BM, tile // down % across * BN, tile // (down * across)
        d_q = tl.zeros((BM, BN), tl.float32)
        for k in range(0, C, BK):
            d_q = dot(load(d_scores, chunk, row, k), load(q, chunk, k, column), d_q)
        if states is not None:
            for k in range(0, D, BK):
                d_q = dot(load(d_reads, chunk, row, k), load(states, chunk, column, k).T, d_q)
            for k in range(0, D, BK):
                d_q = dot(load(written, chunk, row, k), load(d_states, chunk, column, k).T, d_q)
        t = chunk % chunks * C + row + tl.arange(0, BM)
        # Half a tile at a time needs half the shared memory.
        left, right = d_q.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        _finish(left, d_x_in, d_x_out, rotation, n, chunk, row, column, t)
        _finish(right, d_x_in, d_x_out, rotation, n, chunk, row, column + BN // 2, t)
