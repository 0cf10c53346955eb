"""Triton kernels for one token per row.

A program owns BN neurons of one head and row, and writes its part of a sum over the neurons.
`add_parts` adds the parts in a fixed order, which atomics would not.
"""

import triton
import triton.language as tl

from dragon_exp.kernels.triton.neurons import cos_sin
from dragon_exp.kernels.triton.norms import norm


@triton.jit
def _place(rows, n, BN: tl.constexpr):
    """This program's row, head and first neuron, and the index of its part."""
    # Rows vary fastest, so that programs which read the same weights run together.
    row, tile = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows
    head = tl.program_id(1).to(tl.int64)
    return row, head, tile * BN, (row * tl.num_programs(1) + head) * tl.cdiv(n, BN) + tile


@triton.jit
def _load_encoder(encoder, head, neurons, columns, n, D):
    inside = (columns < D)[:, None] & (neurons < n)[None, :]
    return tl.load(encoder + head * D * n + (columns[:, None] * n + neurons), inside, other=0.0)


@triton.jit
def _fire(vector, weights):
    return tl.maximum(tl.sum(vector[:, None] * weights, 0), 0.0, tl.PropagateNan.ALL)


@triton.jit
def _sparse_product(
    vector, matrix, D, STEP: tl.constexpr, BD: tl.constexpr, EVICTION: tl.constexpr
):  # fmt: skip
    """vector · matrix [len(vector), D]. Rows where the vector is 0 are not read."""
    total, columns = tl.zeros((STEP, BD), tl.float32), tl.arange(0, BD)[None, :]
    for first in tl.static_range(0, vector.shape[0], STEP):
        rows = first + tl.arange(0, STEP)
        factors = tl.gather(vector, rows, 0)[:, None]
        inside, pointers = (factors != 0) & (columns < D), matrix + (rows[:, None] * D + columns)
        total += factors * tl.load(pointers, inside, other=0.0, eviction_policy=EVICTION)
    return tl.sum(total, 0)


@triton.jit
def _read_and_write(q, v, state, log_decay, gate, is_shifted, unit, real, D):
    before, after, q_before, q_after = state
    neurons, columns = tl.arange(0, q.shape[0]), tl.arange(0, v.shape[0])
    offsets, inside = neurons[:, None] * D + columns, real[:, None] & (columns < D)
    # ρ is not read again before the next token, so it should not push weights out of the cache.
    rho = tl.load(before + unit * D + offsets, inside, other=0.0, eviction_policy="evict_first")
    rho *= tl.exp(gate)
    a, key = tl.sum(q[:, None] * rho, 0), q
    if q_before is not None:
        key = tl.where(is_shifted, tl.load(q_before + unit + neurons, real, other=0.0), q)
        tl.debug_barrier()  # in place, every warp must have read the old q
        tl.store(q_after + unit + neurons, q, real)
    rho = (rho + key[:, None] * v[None, :]) * tl.exp(log_decay)
    tl.store(after + unit * D + offsets, rho, inside, eviction_policy="evict_first")
    return a


@triton.jit
def _read_and_defer(
    q, v, rho, recent, log_decay, gate, is_shifted, row, sequence, first, n, D,
    W: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    count, queries, values, written_at, clock = recent
    neurons, columns = first + tl.arange(0, q.shape[0]), tl.arange(0, v.shape[0])
    count, slots = tl.load(count).to(tl.int32), tl.arange(0, W)
    queries += sequence * (1 + W) * n + n
    values += row * W * D
    waits, key_slots = slots < count, slots - is_shifted.to(tl.int32)
    keys = tl.load(queries + (key_slots[:, None] * n + neurons), waits[:, None] & (neurons < n), 0)
    now = tl.load(clock + sequence * (1 + W) + count) + gate
    then = tl.load(written_at + sequence * W + slots, waits, other=0.0)
    rho += (sequence * n + first) * D
    a = _sparse_product(q, rho, D, STEP, v.shape[0], "evict_first") * tl.exp(now.to(tl.float32))
    scores = tl.where(waits, tl.sum(keys * q, 1) * tl.exp((now - then).to(tl.float32)), 0.0)
    a += _sparse_product(scores, values, D, min(STEP, W), v.shape[0], "")
    tl.store(queries + count * n + neurons, q, neurons < n)
    if first == 0:  # all heads write the same v
        tl.store(values + count * D + columns, v, columns < D)
        tl.store(written_at + sequence * W + count, now)
        tl.store(clock + sequence * (1 + W) + count + 1, now + log_decay)
    return a


@triton.jit(do_not_specialize=["plain", "rows"])
def attend(
    v_in, encoder, rotation, log_decays, gates, plain, state, recent, x_io, parts, rows,
    n: tl.constexpr, D: tl.constexpr, W: tl.constexpr,
    BN: tl.constexpr, STEP: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """x [H, B, n] is an output if there is an encoder, and else an input."""
    row, head, first, part = _place(rows, n, BN)
    neurons, columns = first + tl.arange(0, BN), tl.arange(0, BD)
    sequence, x_io = row * tl.num_programs(1) + head, x_io + (head * rows + row) * n + neurons
    v = tl.load(v_in + row * D + columns, columns < D, other=0.0).to(tl.float32)
    cos, sin = cos_sin(tl.load(rotation + neurons // 2 * 2, neurons < n, other=0))
    gate = 0.0 if gates is None else tl.load(gates + sequence)
    log_decay = 0.0 if log_decays is None else tl.load(log_decays + head)
    if encoder is not None:
        x = _fire(v, _load_encoder(encoder, head, neurons, columns, n, D))
        tl.store(x_io, x, neurons < n)
    else:
        x = tl.load(x_io, neurons < n, other=0.0).to(tl.float32)
    partner = tl.gather(x, tl.arange(0, BN) ^ 1, 0)
    q = tl.where(neurons < n, x * cos + tl.where(neurons % 2 == 0, -partner, partner) * sin, 0.0)
    is_shifted = head >= plain
    if recent is None:
        unit = sequence * n + first
        a = _read_and_write(q, v, state, log_decay, gate, is_shifted, unit, neurons < n, D)
    else:
        a = _read_and_defer(
            q, v, state[0], recent, log_decay, gate, is_shifted, row, sequence, first, n, D, W, STEP
        )
    tl.store(parts + part * D + columns, a, columns < D)


@triton.jit(do_not_specialize=["rows"])
def emit(
    a_in, x_in, encoder_v, decoder, parts, rows, n: tl.constexpr, D: tl.constexpr,
    BN: tl.constexpr, STEP: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    row, head, first, part = _place(rows, n, BN)
    neurons, columns = first + tl.arange(0, BN), tl.arange(0, BD)
    sequence = row * tl.num_programs(1) + head
    weights = _load_encoder(encoder_v, head, neurons, columns, n, D)  # in flight during the norm
    x = tl.load(x_in + (head * rows + row) * n + neurons, neurons < n, other=0.0)
    a, _ = norm(tl.load(a_in + sequence * D + columns, columns < D, other=0.0), columns < D, D)
    g = tl.where(neurons < n, x * _fire(a, weights), 0.0)
    out = _sparse_product(g, decoder + (head * n + first) * D, D, STEP, BD, "")
    tl.store(parts + part * D + columns, out, columns < D)


@triton.jit
def add_parts(parts, out, count, D, BM: tl.constexpr, BD: tl.constexpr):
    """[groups, count, D] to [groups, D]."""
    group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BD + tl.arange(0, BD)
    total = tl.zeros((BM, BD), tl.float32)
    for first in range(0, count, BM):
        rows = first + tl.arange(0, BM)[:, None]
        inside = (rows < count) & (columns < D)[None, :]
        total += tl.load(parts + (group * count + rows) * D + columns[None, :], inside, other=0.0)
    tl.store(out + group * D + columns, tl.sum(total, 0), columns < D)
