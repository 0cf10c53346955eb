"""Every executor against `dense` in fp64: the output, the last state and each gradient."""

import dataclasses
from statistics import median
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from dragon_exp.kernels import dropout, executors
from dragon_exp.kernels.executors import choose_executor
from dragon_exp.kernels.triton.gpu import Gpu
from dragon_exp.models.contracts import State
from dragon_exp.models.dragon.lowbit.config import MATRICES
from dragon_exp.models.dragon.model import Dragon

VOCAB = 19
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
FAST = [
    pytest.param("chunked", "cpu"),
    pytest.param("chunked", "cuda", marks=gpu),
    pytest.param("fused", "cuda", marks=gpu),
]
fast = pytest.mark.parametrize(("executor", "device"), FAST)
every = pytest.mark.parametrize(
    ("executor", "device"), [("dense", "cpu"), ("recurrent", "cpu"), *FAST]
)


class Case(NamedTuple):
    rows: int = 2
    length: int = 24
    width: int = 16
    heads: int = 2
    n: int = 32
    p: float = 0.25
    decay: str = "learned"
    stateful: bool = True
    layers: int = 2
    seed: int = 0

    def model(self, executor, device, dtype=torch.float32):
        torch.manual_seed(self.seed)
        model = Dragon(
            VOCAB, self.layers, self.width, self.heads, self.heads * self.n, self.p, executor,
            self.decay,
        )  # fmt: skip
        model.row_keys = dropout.row_keys(0, 0, range(self.rows)).to(device)
        return model.to(device, dtype)

    def tokens(self, device):
        generator = torch.Generator().manual_seed(1)
        return torch.randint(VOCAB, (self.rows, self.length), generator=generator).to(device)


CASES = {
    "plain": Case(length=64, width=64, n=128, p=0, decay="none", stateful=False),
    "everything": Case(),
    "odd": Case(rows=3, length=37, width=21, heads=3, n=26),
    "one token": Case(length=1),
    "chunks": Case(length=384, width=32, n=64, decay="none", stateful=False),
    "ragged chunks": Case(length=301, width=20, n=14),
    "wide": Case(rows=1, length=150, width=264, n=136, decay="alibi", layers=1),
}


def noise(like, seed):
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))
    return values.to(like.device, like.dtype)


def results(case, model, autocast=None, call=lambda function: function):
    """Everything a pass produces, by name, under fixed random gradients of its outputs."""
    device = model.encoder.device
    tokens, leaves = case.tokens(device), dict(model.named_parameters())
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        if case.stateful:
            zeros = model.initial_state(case.rows).layers
            first = tuple((noise(z, 2) * 0.1).requires_grad_() for z in zeros)
            leaves |= {f"first state {i}": rho for i, rho in enumerate(first)}
            logits, state = call(model.advance)(tokens, State(first, 1000))
            outputs = {"logits": logits} | {f"state {i}": s for i, s in enumerate(state.layers)}
        else:
            outputs = {"logits": call(model)(tokens)}
    torch.autograd.backward(list(outputs.values()), [noise(x, 3) for x in outputs.values()])
    return outputs | {name: x.grad for name, x in leaves.items() if x.grad is not None}


def errors(actual, expected):
    assert actual.keys() == expected.keys()
    return {
        name: float((actual[name].detach().to(x) - x).norm() / x.norm().clamp(min=1e-30))
        for name, x in ((name, x.detach()) for name, x in expected.items())
    }


def assert_within(bound, actual, expected):
    assert not {name: e for name, e in errors(actual, expected).items() if not e <= bound}


def exact(case, device="cpu"):
    return results(case, case.model("dense", device, torch.float64))


@every
@pytest.mark.parametrize("name", CASES)
def test_fp32_matches_fp64(executor, device, name):
    case = CASES[name]
    assert_within(1e-4, results(case, case.model(executor, device)), exact(case))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.builds(
        Case,
        rows=st.integers(1, 3),
        length=st.integers(1, 20) | st.integers(250, 400),
        width=st.integers(3, 12),
        heads=st.integers(1, 3),
        n=st.integers(1, 9).map(lambda pairs: 2 * pairs),
        p=st.sampled_from([0, 0.3]),
        decay=st.sampled_from(["none", "alibi"]),
        stateful=st.booleans(),
        layers=st.integers(1, 2),
        seed=st.integers(0, 9),
    )
)
def test_chunked_is_dense_at_any_size(case):
    assert_within(1e-8, results(case, case.model("chunked", "cpu", torch.float64)), exact(case))


@fast
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stateful", [False, True])
def test_half_precision_error_is_at_most_twice_the_plain_models(executor, device, dtype, stateful):
    # Most of the error is from relus that flip, which is luck: hence many units and seeds.
    sizes = Case(1, 260, 16, 4, 32) if device == "cpu" else Case(2, 1100, 256, 8, 512)
    case = sizes._replace(layers=1) if stateful else sizes._replace(length=96, stateful=False)
    found = {"dense": [], executor: []}
    for seed in range(9):
        case = case._replace(seed=seed)
        expected = exact(case, device)
        for name, each in found.items():
            each.append(errors(results(case, case.model(name, device), dtype), expected))
    # A first state's gradient comes from a few tokens, so one flip there outweighs all the rest.
    typical = {name: min if name.startswith("first state") else median for name in expected}
    plain, fast = (
        {k: f(x[k] for x in each) for k, f in typical.items()} for each in found.values()
    )
    assert not {name: (x, plain[name]) for name, x in fast.items() if not x <= 2 * plain[name]}


@fast
def test_reruns_are_bit_exact(executor, device):
    case = CASES["ragged chunks"]
    assert_within(0, *(results(case, case.model(executor, device)) for _ in range(2)))


@fast
@pytest.mark.parametrize("frozen", [*MATRICES, "decay_logit"])
def test_a_frozen_parameter_gets_no_gradient(executor, device, frozen):
    case = Case()
    expected, model = results(case, case.model(executor, device)), case.model(executor, device)
    model.get_parameter(frozen).requires_grad_(False)
    del expected[frozen]
    assert_within(0, results(case, model), expected)


def test_a_frozen_matrix_saves_its_product():
    def products(model):
        with torch.profiler.profile() as profile:
            results(case, model)
        return sum(event.name == "aten::bmm" for event in profile.events())

    case = Case(layers=1)
    model = case.model("chunked", "cpu")
    all_trainable = products(model)
    for name in MATRICES:
        model.get_parameter(name).requires_grad_(False)
    assert products(model) == all_trainable - len(MATRICES)


@every
def test_lean_changes_no_result(executor, device):
    case = Case()
    model = case.model(executor, device)
    model.lean = True
    assert_within(0, results(case, model), results(case, case.model(executor, device)))


@every
@pytest.mark.parametrize("lean", [False, True])
def test_lean_keeps_no_neuron_sized_activation(executor, device, lean):
    case = Case(rows=4, width=8, n=64)
    model, sizes = case.model(executor, device), []
    model.lean = lean
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        model(case.tokens(device))
    assert (max(sizes) < case.rows * case.length * case.n) == lean


@fast
@pytest.mark.parametrize("lean", [False, True])
def test_compiles_to_one_graph(executor, device, lean):
    case = CASES["odd"]._replace(layers=1, stateful=not lean)
    model = case.model(executor, device)
    model.lean = lean
    backend = "inductor" if device == "cuda" else "aot_eager"  # a CPU may have no C++ compiler
    compiled = results(
        case, model, call=lambda f: torch.compile(f, backend=backend, fullgraph=True)
    )
    assert_within(1e-4, compiled, exact(case))


@fast
@pytest.mark.parametrize("name", ["plain", "ragged chunks"])
def test_fake_operators_describe_the_real_ones(executor, device, name):
    case = CASES[name]
    with torch._subclasses.CrossRefFakeMode(lambda op: op.namespace != "dragon_exp"):
        results(case, case.model(executor, device), torch.bfloat16)


def test_a_pass_can_be_planned_without_memory():
    with FakeTensorMode():
        model = Dragon(VOCAB, 2, 256, 4, 2**20, executor="chunked")
        model(torch.zeros(64, 4096, dtype=torch.long)).sum().backward()
    assert model.decoder.grad.shape == (2**20, 256)


@fast
def test_stages_in_a_row_are_forward(executor, device):
    case = Case(stateful=False)

    def staged(model):
        def run(x):
            for stage in model.stages():
                x = stage.run(x, model.row_keys)
            return x

        return run

    assert_within(1e-4, results(case, case.model(executor, device), call=staged), exact(case))


@fast
def test_a_share_of_the_neurons_matches_dense(executor, device):
    case = Case(heads=3)

    def share(model):
        # Doubling stands for a second rank that holds the same values.
        model.share = dataclasses.replace(
            model.share, heads=range(1, 3), neurons=range(10, 26), sum_over_head=lambda a: a * 2
        )
        for name, axes in model.split_axes().items():
            part = model.get_parameter(name).detach().view(axes.shape)
            part = part.narrow(axes.head, 1, 2).narrow(axes.neuron, 10, 16).contiguous()
            setattr(model, name, torch.nn.Parameter(part.flatten(0, int(name == "decoder"))))
        return model

    expected = results(case, share(case.model("dense", "cpu", torch.float64)))
    assert_within(1e-4, results(case, share(case.model(executor, device))), expected)


@fast
def test_half_precision_weights_have_their_gradients_summed_in_fp32(executor, device, monkeypatch):
    case = Case(stateful=False, decay="none", layers=3)
    model, sums = case.model(executor, device, torch.bfloat16), []
    neurons = executors.FAST[executor].neurons

    def watched(v, operands, state):
        operands.encoder.register_hook(sums.append)
        return neurons(v, operands, state)

    monkeypatch.setitem(
        executors.FAST, executor, executors.FAST[executor]._replace(neurons=watched)
    )
    gradient = results(case, model)["encoder"]
    assert sums[0].dtype == torch.float32
    assert torch.equal(gradient, sums[0].bfloat16())


@every
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["plain", "odd"])
def test_prefill_then_single_tokens_is_one_pass(executor, device, in_place, name):
    case = CASES[name]._replace(length=14)
    model, oracle = case.model(executor, device), case.model("dense", "cpu", torch.float64)
    start = 100_000
    with torch.no_grad():
        first = oracle.eval().initial_state(case.rows)._replace(position=start)
        logits, last = oracle.advance(case.tokens("cpu"), first)
        state = model.eval().initial_state(case.rows)
        state, parts = state._replace(position=torch.tensor(start, device=device)), []
        for tokens in case.tokens(device).split([9, 1, 1, 2, 1], dim=1):
            if in_place:
                parts.append(model.advance_(tokens, state))
                continue
            before, copy = state, state.layers[0].clone()
            part, state = model.advance(tokens, state)
            parts.append(part)
            assert torch.equal(before.layers[0], copy)
    assert state.position == start + case.length
    actual = dict(enumerate((torch.cat(parts, dim=1), *state.layers)))
    assert_within(1e-4, actual, dict(enumerate((logits, *last.layers))))


def test_constant_weights_are_cast_once_and_then_let_go():
    case = Case(p=0)
    model, tokens = case.model("chunked", "cpu"), case.tokens("cpu")
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        before = model(tokens)
        with model.constant_weights():
            model.decoder.neg_()
            assert torch.equal(model(tokens), before)
        assert not torch.equal(model(tokens), before)


def test_fused_is_refused_on_a_cpu():
    with pytest.raises(ValueError, match=r"model\.executor=auto"):
        choose_executor("fused", torch.device("cpu"))


def test_second_derivatives_are_refused():
    model = Case().model("chunked", "cpu")
    with pytest.raises(RuntimeError, match="dense"):
        torch.autograd.grad(model(Case().tokens("cpu")).sum(), model.encoder, create_graph=True)


def test_auto_is_chunked_on_a_cpu_and_other_names_stand():
    assert choose_executor("auto", torch.device("cpu")) == "chunked"
    assert choose_executor("auto", torch.device("mps")) == "dense"
    assert choose_executor("recurrent", torch.device("cpu")) == "recurrent"


@gpu
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("name", ["odd", "ragged chunks", "wide"])
def test_half_precision_tiles_at_odd_sizes(monkeypatch, portable, name):
    if portable:  # what an Ampere GPU runs
        monkeypatch.setattr("dragon_exp.kernels.triton.gpu._properties", lambda _: Gpu(8, 8))
    case = CASES[name]._replace(layers=1)
    found = errors(results(case, case.model("fused", "cuda"), torch.float16), exact(case))
    # One relu that flips moves a gradient by several percent at these sizes.
    assert found["logits"] < 2e-3
    assert all(error < 0.1 for error in found.values()), found
