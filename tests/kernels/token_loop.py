"""The layer as a loop over tokens in fp64, and cases that compare `chunks.neurons` with it."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from dragon_exp.kernels import chunks, dropout, layer, recent, rounding
from dragon_exp.kernels.layer import LowBit, Operands, norm, rope
from dragon_exp.kernels.rounding import straight_through

START = 1000


class Case(NamedTuple):
    rows: int = 2
    length: int = 24
    width: int = 16
    heads: int = 3
    n: int = 32
    decay: str = "gate"  # or "constant" or "none"
    shifted: int = 2
    parts: int = 2  # of the state: ρ, the last q, and with the delta rule the last read
    p: float = 0.25
    split: bool = False  # whether another rank holds half of each head
    levels: int = 0
    coded: bool = False
    seed: int = 0
    delta: bool = False


ODD = Case(rows=3, length=37, width=21, n=26)
RAGGED = Case(length=301, width=20, n=14)
LONG = RAGGED._replace(length=601, delta=True)  # `fused` gives the delta rule larger chunks
CASES = {
    "both": Case(length=80, parts=0),
    "both, odd sizes": ODD,
    "both, ragged chunks": RAGGED,
    "both, one token": Case(length=1),
    "both, no state in": Case(rows=1, length=384, heads=2, shifted=1, parts=0),
    "both, split heads": RAGGED._replace(split=True),
    "gate": RAGGED._replace(shifted=0, parts=1),
    "shift": RAGGED._replace(decay="none", shifted=3),
    "shift, constant decay": RAGGED._replace(decay="constant"),
    "another rank's shift": ODD._replace(shifted=0),
    "stock": RAGGED._replace(decay="constant", shifted=0, parts=1),
    "delta": Case(length=150, parts=0, delta=True),
    "delta, odd sizes": ODD._replace(parts=3, delta=True),
    "delta, ragged chunks": LONG._replace(parts=3),
    "delta, no state in": LONG._replace(rows=1, shifted=3, parts=0),
    "delta, no shift": LONG._replace(shifted=0, parts=1),
}
LOWBIT = {
    "rounded": ODD._replace(levels=127),
    "coded": RAGGED._replace(coded=True, split=True),
    "all": Case(levels=7, coded=True, parts=0),
}


def leaves_of(case, device="cpu", dtype=torch.float64):
    """Each tensor that has a gradient, by name. Its values are the same in any dtype from fp32."""
    generator = torch.Generator().manual_seed(case.seed)
    random = partial(torch.randn, generator=generator)
    rows, length, width, heads, n = case[:5]
    leaves = {
        "v": random(rows, length, width),
        "encoder": random(heads, width, n) / width**0.5,
        "encoder_v": random(heads, width, n) / width**0.5,
        "decoder": random(heads * n, width) / n,
    }
    # The first head forgets within a few tokens, and the last remembers across chunks.
    logits = torch.linspace(1, 7, heads) if heads > 1 else torch.tensor([5.0])
    if case.decay == "gate":
        leaves["gate"] = F.logsigmoid(logits[:, None] + 2 * random(rows, heads, length))
    if case.decay == "constant":
        leaves["log_decay"] = F.logsigmoid(logits)
    state = {"rho": random(rows, heads, n, width), "last_q": random(rows, heads, n, 1)}
    state["last_read"] = random(rows, heads, 1, width)
    if case.delta:
        leaves["rate"] = random(rows, heads, length).sigmoid() * 2 / 3
    leaves |= dict(list(state.items())[: case.parts])
    return {name: x.to(device, dtype).requires_grad_() for name, x in leaves.items()}


def arguments(case, leaves, fused=False, start=START):
    """(v, operands, state)"""
    v = leaves["v"]
    rotate = layer.rotation_steps if fused else layer.rotation_table
    mask = None
    if case.p:
        rows = dropout.row_keys(0, 0, range(case.rows)).to(v.device)
        units = torch.arange(case.heads * case.n, device=v.device).view(case.heads, case.n)
        tokens = dropout.token_keys(rows, 0, v.shape[1], start)
        mask = dropout.Dropout(case.p, tokens, dropout.unit_keys(units))
    operands = Operands(
        leaves["encoder"],
        leaves["encoder_v"],
        leaves["decoder"],
        rotate(start, v.shape[1], range(case.n), case.n, layer.ROTARY_BASE, v),
        log_decay=leaves.get("log_decay"),
        gate=leaves.get("gate"),
        shifted=case.shifted,
        rate=leaves.get("rate"),
        dropout=mask,
        # Doubling stands for a second rank that holds the same values.
        sum_over_head=(lambda a: a * 2) if case.split else None,
        lowbit=LowBit(case.levels, case.coded, lambda x: x) if case.levels or case.coded else None,
    )
    return (
        v,
        operands,
        tuple(leaves[x] for x in ("rho", "last_q", "last_read") if x in leaves) or None,
    )


def attend_by_token(q, v, operands, state):
    """a [B, H, T, D] and the state after it, by the definition."""
    rows, heads, length, n = q.shape
    rho = state[0] if state else q.new_zeros(rows, heads, n, v.shape[-1])
    last_q = state[1] if state and len(state) > 1 else q.new_zeros(rows, heads, n, 1)
    is_shifted = (torch.arange(heads, device=q.device) >= heads - operands.shifted)[:, None, None]
    reads = [state[2] if state and len(state) > 2 else 0]
    for t, q_t, v_t in zip(range(length), q.split(1, 2), v.split(1, 2), strict=True):
        if operands.gate is not None:
            rho = rho * operands.gate[:, :, t, None, None].exp()
        reads.append(q_t @ rho)
        key = torch.where(is_shifted, last_q, q_t.mT)
        if operands.rate is not None:
            recalled = torch.where(is_shifted, reads[-2], reads[-1])
            v_t = operands.rate[:, :, t, None, None] * (v_t - recalled) / (key.mT @ key + 1)
        rho = rho + key * v_t
        if operands.log_decay is not None:
            rho = rho * operands.log_decay[:, None, None].exp()
        last_q = q_t.mT
    return torch.cat(reads[1:], 2), *(rho, last_q, reads[-1])[: len(state or ())]


def attend_at_once(q, v, operands, state):
    """The same from no state, through the T×T scores, as plain torch would under autocast."""
    plain = q.shape[1] - operands.shifted
    keys = torch.cat((q[:, :plain], F.pad(q[:, plain:], (0, 0, 1, -1))), dim=1)
    sums = operands.gate.cumsum(-1)
    scores = ((q @ keys.mT) * (sums[..., None] - sums[..., None, :]).tril().exp()).tril(-1)
    if operands.rate is not None:
        late = torch.cat((scores[:, :plain], F.pad(scores[:, plain:], (0, 0, 1, -1))), dim=1)
        divisors = (keys.to(scores).square().sum(-1) + 1) / operands.rate
        v = torch.linalg.solve_triangular(late + divisors.diag_embed(), v, upper=False)
    return [scores @ v]


def oracle(v, operands, state, attend=attend_by_token):
    """The layer. With saved codes its gradient is the usual one, at the decoded x and y."""
    levels, coded, _ = operands.lowbit or (0, False, None)

    def rounded(x, peak=None):
        return straight_through(x, rounding.rounded(x, levels, peak)) if levels else x

    def fire(inputs, matrix):
        inputs = rounded(inputs)
        x = torch.relu(inputs @ matrix)
        rows, columns = rounding.noise_floors(inputs, matrix)
        return x * (x >= rows * columns[:, None]) if levels else x

    def decoded(x):
        step = rounding.code_steps(rounding.row_peaks(x))
        return rounding.from_codes(rounding.to_codes(x, step), step)

    v = v[:, None]
    x = fire(v, operands.encoder)
    a, *after = exact = attend(rope(x, operands.rotation), v, operands, state)
    if coded:
        saved_x = straight_through(x, decoded(x))
        near = attend(rope(saved_x, operands.rotation), v, operands, state)
        a, *after = map(straight_through, near, exact)
    y = fire(norm(operands.sum_over_head(a) if operands.sum_over_head else a), operands.encoder_v)
    if operands.dropout:
        p, tokens, units = operands.dropout
        y = y * dropout.keep_mask(p, tokens[:, None, :, None], units[:, None]) / (1 - p)
    g = (x * y).transpose(1, 2).flatten(2)
    peak = rounding.row_peaks(g) * (1 - rounding.NUDGE)
    out = rounded(g, peak) @ operands.decoder
    if coded:
        saved_g = (saved_x * straight_through(y, decoded(y * (x > 0)))).transpose(1, 2).flatten(2)
        out = straight_through(rounded(saved_g, peak) @ operands.decoder, out)
    return out, tuple(after) or None


def outputs_of(out, state):
    return {"out": out} | dict(zip(("next rho", "next q", "next read"), state or (), strict=False))


def results(case, leaves, function, fused=False, autocast=None):
    """The outputs, and each leaf's gradient under fixed random gradients of the outputs."""
    with torch.autocast(leaves["v"].device.type, autocast, enabled=autocast is not None):
        outputs = outputs_of(*function(*arguments(case, leaves, fused)))
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in outputs.values()
    )
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return outputs | dict(zip(leaves, gradients, strict=True))


def exact(case):
    return results(case, leaves_of(case), oracle)


def found(case, fused, device, dtype=torch.float32, autocast=None, call=lambda function: function):
    function = call(partial(chunks.neurons, fused=fused))
    return results(case, leaves_of(case, device, dtype), function, fused, autocast)


def errors(actual, expected):
    assert {k: x.shape for k, x in actual.items()} == {k: x.shape for k, x in expected.items()}
    return {
        name: ((actual[name].to(x) - x).norm() / x.norm().clamp(min=1e-30)).item()
        for name, x in expected.items()
    }


def assert_within(bound, actual, expected):
    wrong = {name: e for name, e in errors(actual, expected).items() if not e <= bound}
    assert not wrong, wrong


@torch.no_grad()
def check_pieces_make_one_pass(case, fused, device, in_place):
    case = case._replace(length=14, p=0)
    expected = outputs_of(*oracle(*arguments(case, leaves_of(case))))
    leaves = leaves_of(case, device, torch.float32)
    state, outs = arguments(case, leaves)[2], []
    for first, last in ((0, 1), (1, 9), (9, 10), (10, 11), (11, 13), (13, 14)):
        piece = leaves | {"v": leaves["v"][:, first:last]}
        piece |= {name: leaves[name][..., first:last] for name in leaves.keys() & {"gate", "rate"}}
        v, operands, _ = arguments(case, piece, fused, START + first)
        before, copies = state, [part.clone() for part in state]
        out, state = chunks.neurons(v, operands._replace(in_place=in_place), state, fused=fused)
        outs.append(out)
        if not in_place:
            assert all(map(torch.equal, before, copies))
        elif last - first == 1 and all(part.is_contiguous() for part in before):
            assert all(new is old for new, old in zip(state, before, strict=True))
    assert_within(1e-4, outputs_of(torch.cat(outs, 1), state), expected)


@torch.no_grad()
def check_deferred_writes(case, fused, device, autocast=None, length=7, room=4):
    """Tokens that wait in a `Recent`, which is folded when it is full and at the end."""
    case = case._replace(length=length, p=0)
    expected = outputs_of(*oracle(*arguments(case, leaves_of(case))))
    leaves = leaves_of(case, device, torch.float32)
    state, outs = arguments(case, leaves)[2], []
    count = torch.zeros(1, dtype=torch.long, device=device)
    waiting = recent.new_recent(state[0], count, room, autocast or torch.float32)
    for t in range(length):
        if t % room == 0 and len(state) > 1:
            waiting.queries[:, :, 0] = state[1][..., 0]
        piece = leaves | {"v": leaves["v"][:, t : t + 1]}
        if "gate" in leaves:
            piece["gate"] = leaves["gate"][..., t : t + 1]
        v, operands, _ = arguments(case, piece, fused, START + t)
        count.fill_(t % room)
        with torch.autocast(device, autocast, enabled=autocast is not None):
            operands = operands._replace(in_place=True, recent=waiting)
            outs.append(chunks.neurons(v, operands, state, fused=fused)[0])
        if t % room == room - 1 or t == length - 1:
            recent.fold_(state, waiting, t % room + 1, case.shifted, case.decay != "none")
    assert_within(3e-2 if autocast else 1e-4, outputs_of(torch.cat(outs, 1), state), expected)
