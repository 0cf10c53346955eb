"""`chunks.neurons` with a gate, shifted keys and the delta rule, against a token loop in fp64."""

from functools import partial
from statistics import median

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import CrossRefFakeMode, FakeTensorMode

from dragon_exp.kernels import chunks
from dragon_exp.kernels.triton.gpu import H100, Gpu, assuming
from dragon_exp.tracing.memory_tracker import MemoryTracker
from tests.kernels.token_loop import (
    CASES,
    LOWBIT,
    RAGGED,
    Case,
    arguments,
    assert_within,
    attend_at_once,
    check_deferred_writes,
    check_pieces_make_one_pass,
    errors,
    exact,
    found,
    leaves_of,
    oracle,
    outputs_of,
    results,
)
from tests.support import needs_gpu

DELTA = CASES["delta, ragged chunks"]
fast = pytest.mark.parametrize(
    ("fused", "device"),
    [
        pytest.param(False, "cpu", id="chunked"),
        pytest.param(False, "cuda", id="chunked-cuda", marks=needs_gpu),
        pytest.param(True, "cuda", id="fused", marks=needs_gpu),
    ],
)


@fast
@pytest.mark.parametrize("name", CASES)
def test_fp32_matches_the_token_loop(fused, device, name):
    assert_within(1e-4, found(CASES[name], fused, device), exact(CASES[name]))


@fast
@pytest.mark.parametrize("name", LOWBIT)
def test_low_bit_activations_match_the_token_loop(fused, device, name):
    # In fp32, an error may change a code.
    dtype, bound = (torch.float32, 5e-3) if fused else (torch.float64, 1e-6)
    assert_within(bound, found(LOWBIT[name], fused, device, dtype), exact(LOWBIT[name]))


@st.composite
def cases(draw):
    heads = draw(st.integers(1, 3))
    shifted = draw(st.integers(0, heads))
    return Case(
        rows=draw(st.integers(1, 3)),
        length=draw(st.integers(1, 20) | st.integers(250, 390)),
        width=draw(st.integers(3, 12)),
        heads=heads,
        n=2 * draw(st.integers(1, 9)),
        decay=draw(st.sampled_from(["gate", "constant", "none"])),
        shifted=shifted,
        parts=draw(st.sampled_from([2, 0] if shifted else [2, 1, 0])),
        p=draw(st.sampled_from([0, 0.3])),
        split=draw(st.booleans()),
        seed=draw(st.integers(0, 9)),
    )


@settings(max_examples=30)
@given(cases())
def test_chunked_is_the_token_loop_at_any_size(case):
    assert_within(1e-8, found(case, False, "cpu", torch.float64), exact(case))


@settings(max_examples=20)
@given(cases())
def test_chunked_is_the_delta_rule_at_any_size(case):
    parts = case.parts and (3 if case.shifted else 1)
    case = case._replace(delta=True, decay="gate", split=False, parts=parts)
    assert_within(1e-8, found(case, False, "cpu", torch.float64), exact(case))


@fast
def test_a_closed_gate_costs_later_tokens_no_digits(fused, device):
    def closed(leaves):
        leaves["gate"].detach()[..., 3::50] = -1e5
        return leaves

    function = partial(chunks.neurons, fused=fused)
    actual = results(RAGGED, closed(leaves_of(RAGGED, device, torch.float32)), function, fused)
    assert_within(1e-4, actual, results(RAGGED, closed(leaves_of(RAGGED)), oracle))


@fast
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("delta", [False, True])
def test_half_precision_error_is_at_most_twice_plain_torchs(fused, device, dtype, chunked, delta):
    # Most of the error is from relus that flip, which is luck: hence several seeds.
    case = Case(1, 260, 16, 4, 32) if device == "cpu" else Case(2, 1100, 256, 4, 512)
    case = case._replace(parts=0, length=case.length if chunked else case.length // 2 - 38)
    written, ratios = partial(oracle, attend=attend_at_once), []
    for seed in range(5):
        case = case._replace(seed=seed, delta=delta)
        expected = results(case, leaves_of(case, device), written)
        plain = results(case, leaves_of(case, device, torch.float32), written, autocast=dtype)
        ours, plain = (
            errors(x, expected) for x in (found(case, fused, device, autocast=dtype), plain)
        )
        ratios.append({name: ours[name] / plain[name] for name in expected})
    medians = {name: median(ratio[name] for ratio in ratios) for name in ratios[0]}
    assert max(medians.values()) <= 2, medians


@fast
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.parts])
def test_single_tokens_and_short_calls_make_one_pass(fused, device, in_place, name):
    check_pieces_make_one_pass(CASES[name], fused, device, in_place)


@fast
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("name", [name for name, x in CASES.items() if x.parts and not x.delta])
def test_deferred_writes_make_one_pass(fused, device, autocast, name):
    check_deferred_writes(CASES[name], fused, device, autocast)


@fast
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("width", [384, 768])
def test_a_wide_models_deferred_writes_make_one_pass(fused, device, autocast, width):
    check_deferred_writes(Case(width=width, parts=2), fused, device, autocast, length=35, room=32)


@fast
def test_a_token_never_reads_its_own_write(fused, device):
    """Not even to rounding: with an empty ρ, the norm would blow any error up to a real read."""
    case = Case(length=1, shifted=3)
    v, operands, state = arguments(case, leaves_of(case, device, torch.float32), fused)
    with torch.autocast(device, torch.bfloat16):
        out, _ = chunks.neurons(v, operands, (state[0] * 0, state[1]), fused=fused)
    assert not out.any()


@fast
def test_reruns_and_a_frozen_gate_change_no_bit(fused, device):
    expected, leaves = found(RAGGED, fused, device), leaves_of(RAGGED, device, torch.float32)
    gate = leaves.pop("gate").detach()
    del expected["gate"]

    def frozen(v, operands, state):
        return chunks.neurons(v, operands._replace(gate=gate), state, fused=fused)

    assert_within(0, results(RAGGED, leaves, frozen, fused), expected)


@fast
@pytest.mark.parametrize("case", [RAGGED, DELTA])
def test_compiles_to_one_graph(fused, device, case):
    backend = "inductor" if device == "cuda" else "aot_eager"  # a CPU may have no C++ compiler
    compile_ = partial(torch.compile, backend=backend, fullgraph=True)
    assert_within(1e-4, found(case, fused, device, call=compile_), exact(case))


@fast
@pytest.mark.parametrize("case", [CASES["both"], RAGGED, LOWBIT["coded"], CASES["delta"], DELTA])
def test_fake_operators_describe_the_real_ones(fused, device, case):
    with CrossRefFakeMode(lambda op: op.namespace != "dragon_exp"):
        found(case, fused, device, autocast=torch.bfloat16)


@pytest.mark.parametrize("fused", [False, True])
def test_no_neuron_sized_tensor_is_added_to_a_planned_pass(fused):
    def count(case):
        tracker = MemoryTracker()
        with FakeTensorMode(), assuming(H100), tracker.recording():
            found(case, fused, "cpu")
        one_head = 4 * case.rows * case.length * case.n
        return sum(block.size for block in tracker.blocks if block.size >= one_head)

    case = Case(rows=4, length=2048, width=8, n=4096, p=0)
    assert count(case) == count(case._replace(decay="none", shifted=0, parts=1)) > 0


def test_operands_that_contradict_each_other_are_refused():
    v, operands, state = arguments(Case(), leaves_of(Case()))
    with pytest.raises(ValueError, match="not both"):
        chunks.neurons(v, operands._replace(log_decay=torch.zeros(3)), state, fused=False)
    with pytest.raises(ValueError, match="last token's q"):
        chunks.neurons(v, operands, state[:1], fused=False)
    for case in (
        DELTA._replace(decay="none"),
        DELTA._replace(split=True),
        DELTA._replace(levels=7),
    ):
        with pytest.raises(ValueError, match="delta rule needs"):
            found(case, False, "cpu")


@needs_gpu
@pytest.mark.parametrize("tiles", ["small", "large", "portable"])
@pytest.mark.parametrize("case", [RAGGED, Case(1, 300, 264, n=136, parts=0), DELTA])
def test_half_precision_tiles_at_odd_sizes(monkeypatch, tiles, case):
    if tiles == "portable":  # what an Ampere GPU runs
        monkeypatch.setattr("dragon_exp.kernels.triton.gpu._properties", lambda _: Gpu(8, 8))
    if tiles == "large":
        monkeypatch.setattr("dragon_exp.kernels.triton.tiles.SMALL_ELEMENTS", 0)
    wrong = errors(found(case, True, "cuda", autocast=torch.float16), exact(case))
    # One relu that flips moves a gradient by several percent at these sizes.
    assert wrong["out"] < 3e-3 and max(wrong.values()) < 0.1, wrong


@needs_gpu
@pytest.mark.parametrize("case", [Case(4, 512, 256, 4, 2048, parts=0), Case(2, 1101, 256, 4, 2046)])
@pytest.mark.parametrize("delta", [False, True])
def test_large_activations_rerun_bit_for_bit_and_match_small_tiles(monkeypatch, case, delta):
    case = case._replace(delta=True, parts=case.parts and 3) if delta else case
    run = partial(found, case, True, "cuda", autocast=torch.bfloat16)
    large = run()
    assert_within(0, run(), large)
    monkeypatch.setattr("dragon_exp.kernels.triton.tiles.SMALL_ELEMENTS", 2**62)
    assert_within(3e-2, run(), large)


@needs_gpu
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("length", [1, 601])
@pytest.mark.parametrize("delta", [False, True])
def test_a_captured_call_follows_new_inputs(fused, length, delta):
    case = Case(length=length, p=0, parts=2 + delta, delta=delta)
    leaves = leaves_of(case, "cuda", torch.float32)

    def call():
        with torch.set_grad_enabled(length > 1):
            out, state = chunks.neurons(*arguments(case, leaves, fused), fused=fused)
        if length == 1:
            return outputs_of(out, state)
        loss = sum(x.square().sum() for x in (out, *state))
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        captured = call()
    for name, other in leaves_of(case._replace(seed=1), "cuda", torch.float32).items():
        leaves[name].detach().copy_(other.detach())
    graph.replay()
    assert_within(1e-5, captured, call())
