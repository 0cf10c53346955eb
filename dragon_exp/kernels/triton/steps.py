"""The steps of `passes` as launches of Triton kernels. Activations are [H, B, chunks, C, ·]."""

import pkgutil
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dragon_exp.kernels.decays import is_clock
from dragon_exp.kernels.dropout import threshold
from dragon_exp.kernels.layer import Operands
from dragon_exp.kernels.products import matrix_gradient
from dragon_exp.kernels.torch_steps import Outer, emit_token, encode_token
from dragon_exp.kernels.triton.ahead import launcher
from dragon_exp.kernels.triton.gpu import gpu_of, is_assumed
from dragon_exp.kernels.triton.tiles import (
    FEW_ROWS,
    OUTER_ROWS,
    TOKEN_ELEMENTS,
    TOKEN_STEP,
    Tile,
    holding_tile,
    span,
    tile_for,
)


def _cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


def _next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@cache
def _load(name: str) -> Any:
    """Import `module.function` from this folder on first use, since that imports Triton."""
    return pkgutil.resolve_name(f"{__package__}.{name}")


def _launch(kernel: str, grid: tuple[int, ...], like: Tensor, *args: Any, **options: Any) -> None:
    if not is_assumed():
        with torch.cuda.device_of(like):  # Triton launches on the current device, not the tensors'
            launcher(_load(kernel), grid)(*args, **options)


def _tiled(x: Tensor, height: int, width: int) -> Any:
    return x.contiguous() if is_assumed() else _load("access.tiled")(x, height, width)


def _by_head(x: Tensor, height: int, width: int) -> Any:
    """x as [H, rows, ·], to be read or written in tiles of this size."""
    return _tiled(x.flatten(1, -2), height, width)


def _by_chunk(x: Tensor, height: int, width: int) -> Any:
    return _tiled(x.flatten(0, 2), height, width)


def _outer(outer: Outer | None, tile: Tile) -> tuple[Any, Any]:
    if outer is None:
        return None, None
    return _by_chunk(outer[0], OUTER_ROWS, tile.m), _by_chunk(outer[1], OUTER_ROWS, tile.n)


def _decay_and_shift(decay: Tensor | None, heads: int, shifted: int) -> tuple[Any, ...]:
    """The arguments `log_decay`, `clock` and `plain` of the kernels in `attention.py`."""
    plain = heads - shifted if shifted else None
    if decay is not None and is_clock(decay):
        return None, decay.contiguous(), plain
    return decay, None, plain


def _projection_grid(tile: Tile, width: int, out: Tensor) -> tuple[tuple[int, int, int], int]:
    """The grid of a kernel that maps rows of this width to the neurons of `out`, and its span."""
    heads, count, n = out.flatten(1, -2).shape
    tiles, columns = _cdiv(count, tile.m), _cdiv(n, tile.n)
    each = span(tiles, heads * columns, tile.occupancy, out.device) if width <= tile.k else 1
    return (columns, _cdiv(tiles, each), heads), each


def _launch_projection(kernel: str, tile: Tile, rows: Tensor, out: Tensor, *args: Any) -> None:
    grid, each = _projection_grid(tile, rows.shape[-1], out)
    _launch(
        kernel, grid, out, _by_head(rows, tile.m, tile.k), *args, out.shape[1:-1].numel(), each,
        D=rows.shape[-1], BM=tile.m, BN=tile.n, BK=tile.k, PARTS=tile.parts, STAGES=tile.stages,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _in_parts(tile: Tile, *neurons: Tensor) -> list[Any]:
    return [_by_head(x, tile.m, tile.n // tile.parts) for x in neurons]


def _launch_norm(kernel: str, width: int, *args: Any) -> None:
    """Launch a norm's kernel. Its tensors are contiguous, and shaped like the first."""
    like = args[0]
    size = like.shape[-1]
    count, block = like.numel() // size, _next_power_of_2(size)
    rows = max(1, 1024 // block)
    _launch(kernel, (_cdiv(count, rows),), like, *args, count, size, width, BM=rows, BD=block)


def encode(values: Tensor, encoder: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    _, width, n = encoder.shape
    x, q = (values.new_empty(*values.shape[:-1], n) for _ in range(2))
    tile = holding_tile("encode", x, width)
    tensors = _by_head(encoder, tile.k, tile.n), *_in_parts(tile, x, q)
    length = x.shape[2] * x.shape[3]
    _launch_projection(
        "neurons.encode", tile, values, x, *tensors, _padded_rotation(rotation, n), n, length
    )
    return x, q


def _padded_rotation(rotation: Tensor, n: int) -> Tensor:
    """Pad the rotation to n / 2 pairs, for n neurons including their padding."""
    missing = n // 2 - len(rotation)
    return torch.nn.functional.pad(rotation, (0, 0, 0, missing)) if missing else rotation


def scores(q: Tensor, decay: Tensor | None, shifted: int) -> Tensor:
    heads, rows, chunks, size, n = q.shape
    tile = tile_for("scores", q)
    out = q.new_empty(*q.shape[:-1], size)
    programs = heads * rows * chunks * _cdiv(size, tile.m) * _cdiv(size, tile.n)
    _launch(
        "attention.scores", (programs,), q,
        _by_chunk(q, tile.m, tile.k), _by_chunk(q, tile.n, tile.k), _by_chunk(out, tile.m, tile.n),
        *_decay_and_shift(decay, heads, shifted), rows * chunks, size, n,
        BM=tile.m, BN=tile.n, BK=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def scan(
    q: Tensor,
    values: Tensor,
    outer: Outer | None,
    fade: Tensor | None,
    first: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor | None]:
    heads, rows, chunks, size, n = q.shape
    tile, width = tile_for("scan", q), values.shape[-1]
    states = q.new_empty(heads, rows, chunks, n, width)
    last = None
    if first is not None:
        first, last = first.contiguous(), first.new_empty(first.shape)
    if fade is not None:
        fade = fade.expand(heads, rows, chunks).contiguous()
    _launch(
        "attention.scan", (heads * rows * _cdiv(n, tile.m) * _cdiv(width, tile.n),), q,
        _by_chunk(q, tile.k, tile.m), _by_chunk(values, tile.k, tile.n), *_outer(outer, tile),
        _by_chunk(states, tile.m, tile.n), fade, first, last, heads, rows, chunks, size, n, width,
        REVERSE=reverse, BM=tile.m, BN=tile.n, BK=tile.k,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return states, last


def solve(
    scores: Tensor, diagonal: Tensor, right: Tensor, shifted: int, transposed: bool
) -> Tensor:
    count, size, width = right.flatten(0, 2).shape
    tile, plain = tile_for("solve", scores), count // len(right) * (len(right) - shifted)
    inverses, out = scores.new_empty(*right.shape[:-1], tile.m), scores.new_empty(right.shape)
    blocks, inverted = (_by_chunk(x, tile.m, tile.m) for x in (scores, inverses))
    _launch(
        "triangular.invert", (count * _cdiv(size, tile.m),), out, blocks, diagonal.contiguous(),
        inverted, plain, size, BM=tile.m, LEVELS=tile.m.bit_length() - 1,
    )  # fmt: skip
    _launch(
        "triangular.substitute", (count * _cdiv(width, tile.n),), out,
        blocks, inverted, right.contiguous(), out, plain, size, width,
        TRANSPOSED=transposed, BM=tile.m, BN=tile.n, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def normalize(a: Tensor, width: int, scale: float, dtype: torch.dtype) -> Tensor:
    out = a.new_empty(a.shape, dtype=dtype)
    _launch_norm("norms.normalize", width, a.contiguous(), out, scale)
    return out


def gate(
    x: Tensor, a: Tensor, encoder_v: Tensor, p: float, tokens: Tensor | None, units: Tensor | None
) -> Tensor:
    _, width, n = encoder_v.shape
    tile, g = holding_tile("gate", x, width), torch.empty_like(x)
    tensors = _by_head(encoder_v, tile.k, tile.n), *_in_parts(tile, x, g)
    keys = None if tokens is None else _tiled(tokens.view(1, 1, -1), 1, tile.m)
    _launch_projection("neurons.gate", tile, a, g, *tensors, keys, units, threshold(p), n)
    return g


def sum_heads(parts: Tensor) -> Tensor:
    out = parts.new_empty(parts.shape[1:], dtype=torch.float32)
    _launch(
        "norms.sum_heads", (_cdiv(out.numel(), 1024),), out,
        parts.contiguous(), out, out.numel(), H=len(parts), BLOCK=1024,
    )  # fmt: skip
    return out


def gate_backward(
    d_out: Tensor, decoder: Tensor, x: Tensor, g: Tensor, want_decoder: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _, n, width = decoder.shape
    tile, parts = holding_tile("gate_backward", x, width), None
    if want_decoder and width <= tile.k:
        spans = _projection_grid(tile, width, x)[0][1]
        parts = decoder.new_empty(spans, *decoder.shape, dtype=torch.float32)
    d_x, d_y = torch.empty_like(x), torch.empty_like(x)
    tensors = _by_head(decoder, tile.n, tile.k), *_in_parts(tile, x, g, d_x, d_y)
    _launch_projection("neurons.gate_backward", tile, d_out[None], d_x, *tensors, parts, n)
    if parts is None:
        return d_x, d_y, matrix_gradient(g, d_out.expand(len(g), *d_out.shape), want_decoder)
    return d_x, d_y, parts[0] if len(parts) == 1 else parts.sum(0)


def normalize_backward(d_normed: Tensor, a: Tensor, width: int, scale: float) -> Tensor:
    d_a = torch.empty_like(d_normed)
    _launch_norm("norms.normalize_backward", width, d_normed, a.contiguous(), d_a, scale)
    return d_a


def scores_backward(d_a: Tensor, values: Tensor, decay: Tensor | None, shifted: int) -> Tensor:
    heads, rows, chunks, size, width = d_a.shape
    tile = tile_for("scores_backward", d_a)
    out = d_a.new_empty(*d_a.shape[:-1], size)
    programs = heads * rows * chunks * _cdiv(size, tile.m) ** 2
    _launch(
        "attention.scores_backward", (programs,), out,
        _by_chunk(d_a, tile.m, tile.k), _by_chunk(values, tile.m, tile.k),
        _by_chunk(out, tile.m, tile.m), *_decay_and_shift(decay, heads, shifted),
        rows * chunks, size, width,
        BM=tile.m, BK=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def clock_backward(d_a: Tensor, values: Tensor, scores: Tensor) -> Tensor:
    heads, rows, chunks, size, width = d_a.shape
    tile = tile_for("clock_backward", d_a)
    tiles = _cdiv(size, tile.m)
    parts = d_a.new_empty(heads, rows, chunks, tiles, size, dtype=torch.float32)
    _launch(
        "attention.clock_backward", (heads * rows * chunks * tiles**2,), parts,
        _by_chunk(d_a, tile.m, tile.k), _by_chunk(values, tile.m, tile.k),
        _by_chunk(scores, tile.m, tile.m), parts, size, width,
        BM=tile.m, BK=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return parts.sum(-2)


def encode_backward(
    d_scores: Tensor,
    q: Tensor,
    through_states: list[tuple[Tensor, Tensor]],
    outer: Outer | None,
    d_x: Tensor,
    x: Tensor,
    rotation: Tensor,
) -> Tensor:
    heads, rows, chunks, size, n = q.shape
    tile = tile_for("encode_backward_states" if through_states else "encode_backward", q)
    out = torch.empty_like(q)
    operands = [
        operand
        for left, right in through_states
        for operand in (_by_chunk(left, tile.m, tile.k), _by_chunk(right, tile.n, tile.k))
    ]
    count = heads * rows * chunks * _cdiv(size, tile.m) * _cdiv(n, tile.n)
    resident = gpu_of(q.device).processors * tile.occupancy
    programs = count if through_states else min(count, resident)
    _launch(
        "neurons.encode_backward", (programs,), q,
        _by_chunk(d_scores, tile.m, tile.k), _by_chunk(q, tile.k, tile.n),
        *(operands or [None] * 4), *_outer(outer, tile),
        *(_by_chunk(t, tile.m, tile.n // 2) for t in (d_x, out)),
        _padded_rotation(rotation, n), n, size, chunks, count,
        D=through_states[0][0].shape[-1] if through_states else 0,
        BM=tile.m, BN=tile.n, BK=tile.k,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def residual(v: Tensor, out: Tensor) -> Tensor:
    after = v.new_empty(v.shape)
    _launch_norm("norms.residual", v.shape[-1], v.contiguous(), out.contiguous(), after)
    return after


def residual_backward(d_after: Tensor, v: Tensor, out: Tensor) -> list[Tensor]:
    inputs = (x.contiguous() for x in (d_after, v, out))
    gradients = [v.new_empty(v.shape), out.new_empty(v.shape)]
    _launch_norm("norms.residual_backward", v.shape[-1], *inputs, *gradients)
    return gradients


def _launch_token(
    kernel: str, x: Tensor, width: int, groups: int, *args: Any, **options: Any
) -> Tensor:
    """Launch a kernel of `token.py` for x [H, B, n], and add its parts into [groups, D]."""
    heads, rows, n = x.shape
    block = _next_power_of_2(width)
    neurons, step = (min(max(2, size // block), 128) for size in (TOKEN_ELEMENTS, TOKEN_STEP))
    tiles = _cdiv(n, neurons)
    parts, total = (
        x.new_empty(size, width, dtype=torch.float32) for size in (rows * heads * tiles, groups)
    )
    _launch(
        kernel, (rows * tiles, heads), x, *args, parts, rows,
        n=n, D=width, BN=neurons, STEP=step, BD=block, **options,
    )  # fmt: skip
    count, columns = len(parts) // groups, 8 if rows <= FEW_ROWS else 32
    _launch(
        "token.add_parts", (groups, _cdiv(width, columns)), x, parts, total, count, width,
        BM=min(_next_power_of_2(count), 8192 // columns), BD=columns, num_warps=8,
    )  # fmt: skip
    return total


def token(
    v: Tensor, operands: Operands, before: tuple[Tensor, ...], after: tuple[Tensor, ...]
) -> Tensor:
    rows, heads, n, width = before[0].shape
    encoder, encoder_v, decoder = (matrix.contiguous() for matrix in operands[:3])
    is_few = rows <= FEW_ROWS
    x = v.new_empty(heads, rows, n, dtype=torch.float32) if is_few else encode_token(v, operands)
    gate = None if operands.gate is None else operands.gate.float().contiguous()
    queries = (before[1], after[1]) if len(before) > 1 else (None, None)
    recent = operands.recent and tuple(operands.recent)
    # A single warp never waits for another, but its registers hold only half-precision weights.
    warps = encoder.element_size() // 2
    # A wide model's waiting values would overflow the registers, so the warps grow with D.
    deferring_warps = min(warps * max(1, _next_power_of_2(width) // 256), 8)
    a = _launch_token(
        "token.attend", x, width, rows * heads,
        v.contiguous(), encoder if is_few else None, operands.rotation, operands.log_decay, gate,
        heads - operands.shifted, (before[0], after[0], *queries), recent, x,
        W=0 if operands.recent is None else operands.recent.values.shape[1],
        num_warps=deferring_warps if recent else 2,
    ).view(rows, heads, 1, width)  # fmt: skip
    if operands.sum_over_head is not None:
        a = operands.sum_over_head(a).contiguous()
    if not is_few:
        return emit_token(a, x, operands)
    return _launch_token("token.emit", x, width, rows, a, x, encoder_v, decoder, num_warps=warps)


def cross_entropy_(logits: Tensor, targets: Tensor, vocab: int, gradient: bool) -> Tensor:
    rows, padded = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    _launch(
        "loss.cross_entropy", (rows,), logits, logits, targets.contiguous(), losses, vocab, padded,
        GRADIENT=gradient, BLOCK=min(_next_power_of_2(padded), 2048), num_warps=4,
    )  # fmt: skip
    return losses


def _launch_pointwise(kernel: str, *args: Any) -> None:
    """Launch a kernel of `lowbit.py` over the neurons of its first tensor."""
    count, n = args[0].flatten(0, -2).shape
    block = _neuron_block(n)
    rows = 4096 // block
    programs = _cdiv(count, rows) * _cdiv(n, block)
    _launch(kernel, (programs,), args[0], *args, count, n, BM=rows, BN=block)


def _neuron_block(n: int) -> int:
    return min(_next_power_of_2(n), 512)


def prune(fired: Tensor, factor: Tensor | None, rows: Tensor, columns: Tensor) -> None:
    floors = rows.contiguous(), columns.contiguous()
    _launch_pointwise("lowbit.prune", fired, factor, *floors, rows[0].numel())


def round_rows(g: Tensor, peak: Tensor, levels: int) -> Tensor:
    out = torch.empty_like(g)
    _launch_pointwise("lowbit.round_rows", g, peak.contiguous(), out, float(levels), peak.numel())
    return out


def peaks(x: Tensor, g: Tensor) -> Tensor:
    tiles = _cdiv(x.shape[-1], _neuron_block(x.shape[-1]))
    parts = x.new_empty(2, *x.shape[:-1], tiles, dtype=torch.float32)
    _launch_pointwise("lowbit.peaks", x, g, parts)
    return parts.amax(-1, keepdim=True)


def pack(x: Tensor, g: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    x_codes, y_codes = (x.new_empty(x.shape, dtype=torch.uint8) for _ in range(2))
    _launch_pointwise("lowbit.pack", x, g, steps, x_codes, y_codes)
    return x_codes, y_codes


def unpack(
    x_codes: Tensor, y_codes: Tensor, steps: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    x, g = (x_codes.new_empty(x_codes.shape, dtype=dtype) for _ in range(2))
    _launch_pointwise("lowbit.unpack", x_codes, y_codes, steps, x, g)
    return x, g


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    q = torch.empty_like(x)
    rotation = _padded_rotation(rotation, x.shape[-1])
    _launch_pointwise("lowbit.rotate", x, q, rotation, x.shape[2] * x.shape[3])
    return q
