"""Triton kernels of attention: a chunk's scores, their gradient, and ρ from chunk to chunk.

At most one of `log_decay` and `clock` is given. `plain` counts the heads before the shifted ones,
and is None if no head is shifted. An argument that is None leaves no code in the kernel.
"""

import triton
import triton.language as tl

from dragon_exp.kernels.triton.access import add_outer, dot, load, store


@triton.jit
def _place(C, BM: tl.constexpr, BN: tl.constexpr):
    """This program's chunk, and its tile of the chunk's [C, C] scores with their lags t - s."""
    tile, down, across = tl.program_id(0), tl.cdiv(C, BM), tl.cdiv(C, BN)
    row, column = tile // across % down * BM, tile % across * BN
    lag = (row + tl.arange(0, BM))[:, None] - (column + tl.arange(0, BN))[None, :]
    return tile // (down * across), row, column, lag


@triton.jit
def _inner(
    left, right, chunk, row, column, size, needed,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A tile of left · rightᵀ, or zeros at no cost if it is not needed."""
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, tl.where(needed, size, 0), BK):
        total = dot(load(left, chunk, row, k), load(right, chunk, column, k).T, total)
    return total


@triton.jit
def _faded(tile, lag, log_decay, clock, head, chunk, row, column, C):
    """The tile decayed from its columns' tokens, which start at `column`, to its rows'."""
    if log_decay is not None:
        tile *= tl.exp(tl.load(log_decay + head) * tl.abs(lag))
    if clock is not None:
        t, s = row + tl.arange(0, tile.shape[0]), column + tl.arange(0, tile.shape[1])
        times = clock + chunk.to(tl.int64) * C
        now, then = tl.load(times + t, t < C, other=0.0), tl.load(times + s, s < C, other=0.0)
        tile *= tl.exp(tl.minimum((now[:, None] - then[None, :]).to(tl.float32), 0.0))
    return tile


@triton.jit(do_not_specialize=["plain", "per_head"])
def scores(
    q_rows, q_columns, out, log_decay, clock, plain, per_head, C, n,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    chunk, row, column, lag = _place(C, BM, BN)
    head, key = chunk // per_head, column
    if plain is not None:
        key -= (head >= plain).to(tl.int32)
    tile = _inner(q_rows, q_columns, chunk, row, key, n, column < row + BM, BM, BN, BK)
    tile = _faded(tile, lag, log_decay, clock, head, chunk, row, column, C)
    store(out, chunk, row, column, tl.where(lag > 0, tile, 0.0))


@triton.jit(do_not_specialize=["plain", "per_head"])
def scores_backward(
    d_a, values, out, log_decay, clock, plain, per_head, C, D, BM: tl.constexpr, BK: tl.constexpr
):  # fmt: skip
    """Columns here index q. On a shifted head, each is the key of the token after it."""
    chunk, row, column, lag = _place(C, BM, BM)
    if column > row:
        return  # its mirror image writes it
    head, token = chunk // per_head, column
    if plain is not None:
        shift = (head >= plain).to(tl.int32)
        token, lag = column + shift, lag - shift
    tile = _inner(d_a, values, chunk, row, token, D, True, BM, BM, BK)
    tile = tl.where(lag > 0, _faded(tile, lag, log_decay, clock, head, chunk, row, token, C), 0.0)
    if column == row:
        store(out, chunk, row, row, tile + tile.T)
    else:
        store(out, chunk, row, column, tile)
        store(out, chunk, column, row, tile.T)


@triton.jit
def clock_backward(d_a, values, scores_in, parts, C, D, BM: tl.constexpr, BK: tl.constexpr):
    """Each token gets a part from each tile in its row or its column: [chunks, tiles, C]."""
    chunk, row, column, _ = _place(C, BM, BM)
    if column > row:
        return  # these scores are 0
    terms = _inner(d_a, values, chunk, row, column, D, True, BM, BM, BK)
    terms *= load(scores_in, chunk, row, column).to(tl.float32)
    reads, writes = tl.sum(terms, 1), tl.sum(terms, 0)
    t, s = row + tl.arange(0, BM), column + tl.arange(0, BM)
    own = parts + chunk.to(tl.int64) * tl.cdiv(C, BM) * C
    if column == row:
        tl.store(own + row // BM * C + t, reads - writes, t < C)
    else:
        tl.store(own + column // BM * C + t, reads, t < C)
        tl.store(own + row // BM * C + s, -writes, s < C)


@triton.jit(do_not_specialize=["heads", "rows", "chunks"])
def scan(
    q, values, left, right, states, fade, first, last, heads, rows, chunks, C, n, D,
    REVERSE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A program keeps [BM, BN] of one row's and head's ρ in registers, in fp32, to the end."""
    tile, down, across = tl.program_id(0), tl.cdiv(n, BM), tl.cdiv(D, BN)
    neuron, column = tile // across % down * BM, tile % across * BN
    sequence = tile // (down * across)
    head = sequence // rows
    rho = tl.zeros((BM, BN), tl.float32)
    if first is not None:
        neurons, columns = neuron + tl.arange(0, BM)[:, None], column + tl.arange(0, BN)[None, :]
        offsets = ((sequence % rows * heads + head).to(tl.int64) * n + neurons) * D + columns
        inside = (neurons < n) & (columns < D)
        rho = tl.load(first + offsets, inside, other=0.0).to(tl.float32)
    for step in range(chunks):
        index = chunks - 1 - step if REVERSE else step
        chunk = sequence * chunks + index
        store(states, chunk, neuron, column, rho)
        if fade is not None:
            rho *= tl.load(fade + chunk)
        if left is not None:
            rho = add_outer(left, right, chunk, neuron, column, rho)
        for k in range(0, C, BK):
            rho = dot(load(q, chunk, k, neuron).T, load(values, chunk, k, column), rho)
    if first is not None:
        tl.store(last + offsets, rho, inside)
