"""Rounded activations and saved codes, in each executor."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dragon_exp.kernels import rounding
from dragon_exp.models.contracts import State
from dragon_exp.models.dragon.lowbit.config import QuantConfig
from tests.kernels.test_executors import CASES, Case, assert_within, errors, fast, gpu, results

SAVED = QuantConfig(saved="int8")
ALL = QuantConfig("ternary", activations="int4", saved="int8")
OPTIONS = {"rounded": QuantConfig(activations="int8"), "saved": SAVED, "all": ALL}


def model_of(case, quant, executor, device="cpu", dtype=torch.float32):
    model = case.model(executor, device, dtype)
    model.quant = quant
    return model


def exact(case, quant, executor="dense"):
    return results(case, model_of(case, quant, executor, dtype=torch.float64))


def saved_bytes(case, model):
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        _logits = model(case.tokens(model.encoder.device))
    return sum(storages.values())


def test_rounding_is_by_each_rows_own_peak():
    x = torch.tensor([[7.0, -3.4, 0.6], [-0.14, 0.051, 0.0], [0.0, 0.0, 0.0]])
    expected = [[7.0, -3.0, 1.0], [-0.14, 0.06, 0.0], [0.0, 0.0, 0.0]]
    torch.testing.assert_close(rounding.rounded(x, 7), torch.tensor(expected))


@given(st.lists(st.just(0.0) | st.floats(2**-60, 2**20, width=32), min_size=1, max_size=9))
def test_a_code_keeps_the_relus_mask_and_is_within_half_a_step(values):
    x = torch.tensor(values)
    step = rounding.code_steps(rounding.row_peaks(x))
    decoded = rounding.from_codes(rounding.to_codes(x, step), step)
    assert torch.equal(decoded > 0, x > 0)
    assert (decoded - x).abs().max() <= x.max() / 509


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["plain", "odd", "one token", "chunks", "ragged chunks"])
def test_chunked_is_dense(option, name):
    case, quant = CASES[name], OPTIONS[option]
    assert_within(1e-6, exact(case, quant, "chunked"), exact(case, quant))


def test_recurrent_is_dense():
    assert_within(1e-6, exact(Case(), ALL, "recurrent"), exact(Case(), ALL))


@fast
@pytest.mark.parametrize("weights", ["ternary", "binary", "int4"])
def test_float_error_decides_no_tie(executor, device, weights):
    """A few percent of these products are exactly 0, and many lie exactly between two codes."""
    case, quant = Case(), QuantConfig(weights, activations="int4", saved="int8")
    assert_within(1e-4, results(case, model_of(case, quant, executor, device)), exact(case, quant))


@gpu
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["odd", "ragged chunks"])
def test_fused_is_dense(option, name):
    case, quant = CASES[name]._replace(layers=1), OPTIONS[option]
    found = results(case, model_of(case, quant, "fused", "cuda"))
    assert_within(2e-3, found, exact(case, quant))  # an fp32 error may change a code


@fast
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_saved_codes_change_no_output_and_each_gradient_a_little(executor, device, autocast):
    case = Case(n=600)
    plain = results(case, case.model(executor, device), autocast)
    found = errors(results(case, model_of(case, SAVED, executor, device), autocast), plain)
    assert [found.pop(name) for name in ("logits", "state 0", "state 1", "lm_head")] == [0] * 4
    assert all(0 < error < 0.05 for error in found.values()), found


@fast
def test_saved_codes_take_two_bytes_a_neuron_in_place_of_twelve(executor, device):
    case = Case(rows=4, length=64, width=8, n=512)
    neurons = case.layers * case.rows * case.length * case.heads * case.n
    plain = saved_bytes(case, case.model(executor, device))
    coded = saved_bytes(case, model_of(case, SAVED, executor, device))
    assert 12 < plain / neurons < 13.5
    assert 2 < coded / neurons < 3


@fast
def test_lean_and_freezing_change_no_gradient(executor, device):
    case = Case()
    expected, model = (model_of(case, ALL, executor, device) for _ in range(2))
    expected = results(case, expected)
    model.lean = True
    model.decoder.requires_grad_(False)
    del expected["decoder"]
    assert_within(0, results(case, model), expected)


@fast
def test_fake_operators_describe_the_real_ones(executor, device):
    case = CASES["odd"]._replace(layers=1)
    with torch._subclasses.CrossRefFakeMode(lambda op: op.namespace != "dragon_exp"):
        results(case, model_of(case, ALL, executor, device), torch.bfloat16)


@gpu
def test_compiles_to_one_graph():
    case = Case(layers=1)
    model = model_of(case, ALL, "fused", "cuda")
    compiled = results(case, model, call=lambda f: torch.compile(f, fullgraph=True))
    assert_within(1e-3, compiled, exact(case, ALL))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("activations", ["none", "int4"])
def test_single_tokens_with_constant_weights_are_one_pass(device, activations):
    case, quant = Case(length=9), QuantConfig("ternary", activations=activations)
    model, tokens = model_of(case, quant, "auto", device).eval(), case.tokens(device)
    state = State(model.initial_state(case.rows).layers, torch.tensor(0, device=device))
    with torch.no_grad():
        expected = model(tokens)
        with model.constant_weights():
            parts = [model.advance_(part, state) for part in tokens.split([6, 1, 1, 1], dim=1)]
    assert_within(1e-4, {"logits": torch.cat(parts, dim=1)}, {"logits": expected})
