"""Triton kernels for one token per row.

A program owns BN neurons of one head and row, and writes its part of a sum over the neurons.
`add_parts` adds the parts in a fixed order, which atomics would not.

These kernels are so short that starting them counts. With EARLY, each starts while the one before
it still runs, and loads its weights before it waits for that one's results.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dragon_exp.kernels.triton.neurons import cos_sin
from dragon_exp.kernels.triton.norms import norm


@triton.jit
def _place(rows, n, D, BN: tl.constexpr, BD: tl.constexpr):
    """Row, head, first neuron, index of the part, and which of a [BN, BD] tile exists."""
    # Rows vary fastest, so that programs which read the same weights run together.
    row, tile = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows
    head = tl.program_id(1).to(tl.int64)
    part = (row * tl.num_programs(1) + head) * tl.cdiv(n, BN) + tile
    inside = (tile * BN + tl.arange(0, BN) < n)[:, None] & (tl.arange(0, BD) < D)[None, :]
    return row, head, tile * BN, part, inside


@triton.jit
def _load_encoder(encoder, head, neurons, columns, n, D):
    inside = (columns < D)[:, None] & (neurons < n)[None, :]
    return tl.load(encoder + (head * D + columns[:, None]) * n + neurons, inside, other=0.0)


@triton.jit
def _fire(vector, weights):
    return tl.maximum(tl.sum(vector[:, None] * weights, 0), 0.0, tl.PropagateNan.ALL)


@triton.jit
def _wait(EARLY: tl.constexpr):
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _read_and_write(q, v, state, log_decay, gate, is_shifted, sequence, neurons, columns, n, D):
    before, after, q_before, q_after = state
    units, inside = sequence * n + neurons, (neurons < n)[:, None] & (columns < D)[None, :]
    offsets = units[:, None] * D + columns[None, :]
    # ρ is not read again before the next token, so it should not push weights out of the cache.
    rho = tl.load(before + offsets, inside, other=0.0, eviction_policy="evict_first")
    rho *= tl.exp(gate)
    a, key = tl.sum(q[:, None] * rho, 0), q
    if q_before is not None:
        last_q = tl.load(q_before + units, neurons < n, other=0.0).to(tl.float32)
        key = tl.where(is_shifted, last_q, q)
        tl.debug_barrier()  # in place, every warp must have read the old q
        tl.store(q_after + units, q, neurons < n)
    rho = (rho + key[:, None] * v[None, :]) * tl.exp(log_decay)
    tl.store(after + offsets, rho, inside, eviction_policy="evict_first")
    return a


@triton.jit
def _read_and_defer(
    q, v, state, recent, log_decay, gate, is_shifted, row, sequence, neurons, columns, n, D,
    W: tl.constexpr,
):  # fmt: skip
    count, queries, values, written_at, clock = recent
    fires = ((neurons < n) & (q != 0))[:, None] & (columns < D)[None, :]
    offsets = (sequence * n + neurons)[:, None] * D + columns[None, :]
    rho = tl.load(state[0] + offsets, fires, other=0.0, eviction_policy="evict_first")
    count, slots = tl.load(count), tl.arange(0, W)
    queries += sequence * (1 + W) * n + n
    values += row * W * D
    waits, key_slots = slots < count, slots - is_shifted.to(tl.int32)
    keys = tl.load(queries + key_slots[:, None] * n + neurons, waits[:, None] & (neurons < n), 0.0)
    waiting = tl.load(values + slots[:, None] * D + columns, waits[:, None] & (columns < D), 0.0)
    now = tl.load(clock + sequence * (1 + W) + count) + gate
    then = tl.load(written_at + sequence * W + slots, waits, other=0.0)
    scores = tl.sum(keys * q, 1) * tl.exp((now - then).to(tl.float32))
    a = tl.sum(scores[:, None] * waiting, 0)
    tl.store(queries + count * n + neurons, q, neurons < n)
    if tl.min(neurons) == 0:  # each head's first program, and all heads write the same v
        tl.store(values + count * D + columns, v, columns < D)
        tl.store(written_at + sequence * W + count, now)
        tl.store(clock + sequence * (1 + W) + count + 1, now + log_decay)
    return a + tl.sum((q * tl.exp(now.to(tl.float32)))[:, None] * rho, 0)


@triton.jit(do_not_specialize=["plain", "rows"])
def attend(
    v_in, encoder, rotation, log_decays, gates, plain, state, recent, x_io, parts, rows, n, D,
    W: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """x [H, B, n] is an output if there is an encoder, and else an input."""
    row, head, first, part, _ = _place(rows, n, D, BN, BD)
    neurons, columns = first + tl.arange(0, BN), tl.arange(0, BD)
    sequence, x_io = row * tl.num_programs(1) + head, x_io + (head * rows + row) * n + neurons
    if encoder is not None:
        weights = _load_encoder(encoder, head, neurons, columns, n, D)
    _wait(EARLY)
    v = tl.load(v_in + row * D + columns, columns < D, other=0.0).to(tl.float32)
    cos, sin = cos_sin(tl.load(rotation + neurons // 2 * 2, neurons < n, other=0))
    gate = 0.0 if gates is None else tl.load(gates + sequence)
    log_decay = 0.0 if log_decays is None else tl.load(log_decays + head)
    if encoder is not None:
        x = _fire(v, weights)
        tl.store(x_io, x, neurons < n)
    else:
        x = tl.load(x_io, neurons < n, other=0.0).to(tl.float32)
    partner = tl.gather(x, tl.arange(0, BN) ^ 1, 0)
    q = x * cos + tl.where(neurons % 2 == 0, -partner, partner) * sin
    is_shifted = head >= plain
    if recent is None:
        a = _read_and_write(
            q, v, state, log_decay, gate, is_shifted, sequence, neurons, columns, n, D
        )
    else:
        a = _read_and_defer(
            q, v, state, recent, log_decay, gate, is_shifted, row, sequence, neurons, columns, n, D, W
        )  # fmt: skip
    tl.store(parts + part * D + columns, a, columns < D)


@triton.jit(do_not_specialize=["rows"])
def emit(
    a_in, x_in, encoder_v, decoder, parts, rows, n, D,
    BN: tl.constexpr, BD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, head, first, part, inside = _place(rows, n, D, BN, BD)
    neurons, columns = first + tl.arange(0, BN), tl.arange(0, BD)
    sequence = row * tl.num_programs(1) + head
    weights = _load_encoder(encoder_v, head, neurons, columns, n, D)
    outputs = tl.load(decoder + (head * n + neurons[:, None]) * D + columns, inside, other=0.0)
    _wait(EARLY)
    x = tl.load(x_in + (head * rows + row) * n + neurons, neurons < n, other=0.0)
    a, _ = norm(tl.load(a_in + sequence * D + columns, columns < D, other=0.0), columns < D, D)
    g = x * _fire(a, weights)
    tl.store(parts + part * D + columns, tl.sum(g[:, None] * outputs, 0), columns < D)


@triton.jit
def add_parts(parts, out, count, D, BM: tl.constexpr, BD: tl.constexpr, EARLY: tl.constexpr):
    """[groups, count, D] to [groups, D]."""
    group, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BD + tl.arange(0, BD)
    total = tl.zeros((BM, BD), tl.float32)
    if EARLY:  # the next kernel may load its weights meanwhile
        gdc_launch_dependents()
        gdc_wait()
    for first in range(0, count, BM):
        rows = first + tl.arange(0, BM)[:, None]
        inside = (rows < count) & (columns < D)[None, :]
        total += tl.load(parts + (group * count + rows) * D + columns[None, :], inside, other=0.0)
    tl.store(out + group * D + columns, tl.sum(total, 0), columns < D)
