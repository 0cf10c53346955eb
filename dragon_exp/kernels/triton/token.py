"""Triton kernels for one token per row. They read the weights and ρ once, and write ρ once.

A program owns BN neurons of one head and row, and writes its part of a sum over the neurons.
`add_parts` adds the parts in a fixed order, which atomics would not.
"""

import triton
import triton.language as tl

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


@triton.jit(do_not_specialize=["plain", "rows"])
def attend(
    v_in, encoder, rotation, log_decay, gate, plain, before, after, q_before, q_after, x_out, parts,
    rows, n, D, BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    row, head, first, part, inside = _place(rows, n, D, BN, BD)
    neurons, columns = first + tl.arange(0, BN), tl.arange(0, BD)
    units = (row * tl.num_programs(1) + head) * n + neurons
    offsets = units[:, None] * D + columns[None, :]
    # ρ is not read again before the next token, so it should not push weights out of the cache.
    rho = tl.load(before + offsets, inside, other=0.0, eviction_policy="evict_first")
    weights = _load_encoder(encoder, head, neurons, columns, n, D)
    v = tl.load(v_in + row * D + columns, columns < D, other=0.0).to(tl.float32)
    cos, sin = cos_sin(tl.load(rotation + neurons // 2 * 2, neurons < n, other=0))
    if gate is not None:
        rho *= tl.exp(tl.load(gate + row * tl.num_programs(1) + head))
    x = _fire(v, weights)
    tl.store(x_out + units, x, neurons < n)
    partner = tl.gather(x, tl.arange(0, BN) ^ 1, 0)
    q = x * cos + tl.where(neurons % 2 == 0, -partner, partner) * sin
    tl.store(parts + part * D + columns, tl.sum(q[:, None] * rho, 0), columns < D)
    key = q
    if q_before is not None:  # loaded this late, the last q spills fewer registers
        last_q = tl.load(q_before + units, neurons < n, other=0.0).to(tl.float32)
        key = tl.where(head >= plain, last_q, q)
        tl.debug_barrier()  # in place, every warp must have read the old q
        tl.store(q_after + units, q, neurons < n)
    rho += key[:, None] * v[None, :]
    if log_decay is not None:
        rho *= tl.exp(tl.load(log_decay + head))
    tl.store(after + offsets, rho, inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["rows"])
def emit(
    a_in, x_in, encoder_v, decoder, parts, rows, n, D, BN: tl.constexpr, BD: tl.constexpr
):  # fmt: skip
    row, head, first, part, inside = _place(rows, n, D, BN, BD)
    neurons, columns = first + tl.arange(0, BN), tl.arange(0, BD)
    sequence = row * tl.num_programs(1) + head
    # The large loads go first, to be in flight during the norm.
    weights = _load_encoder(encoder_v, head, neurons, columns, n, D)
    outputs = tl.load(decoder + (head * n + neurons[:, None]) * D + columns, inside, other=0.0)
    x = tl.load(x_in + sequence * n + neurons, neurons < n, other=0.0)
    a, _ = norm(tl.load(a_in + sequence * D + columns, columns < D, other=0.0), columns < D, D)
    g = x * _fire(a, weights)
    tl.store(parts + part * D + columns, tl.sum(g[:, None] * outputs, 0), columns < D)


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
