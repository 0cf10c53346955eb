"""Quantized weights, their packing, and the compressed state."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dragon_exp import UsageError
from dragon_exp.kernels.layer import rope, rotation_table
from dragon_exp.models.build import build_model
from dragon_exp.models.contracts import Share
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.models.dragon.lowbit.config import MATRICES, QuantConfig
from dragon_exp.models.dragon.lowbit.packing import (
    effective_weights,
    pack_weights,
    packed_bytes,
    unpack_weights,
)
from dragon_exp.models.dragon.lowbit.state_codec import pack_state, unpack_state
from dragon_exp.models.dragon.lowbit.weights import quantize

FORMATS = ["ternary", "binary", "int8", "int4"]
# Two heads of [2 inputs, 2 outputs], with mean magnitudes 0.5 and 3.5.
WEIGHTS = torch.tensor([[[1.4, -0.2], [0.0, -0.4]], [[-7.0, 0.7], [4.2, 2.1]]])
TOKENS = torch.randint(19, (3, 12), generator=torch.Generator().manual_seed(0))


def dragon(quant, executor="chunked", seed=0):
    config = DragonConfig(n_layer=2, n_embd=12, n_head=2, n_neurons=40, executor=executor)
    config.quant = quant
    return config, build_model(config, 19, seed)


@pytest.mark.parametrize(
    ("name", "quant", "expected"),
    [
        ("encoder", QuantConfig("ternary"), [2, 0, 0, 0, -2, 0, 2, 2]),
        ("encoder", QuantConfig("ternary", scale="head"), [0.5, 0, 0, -0.5, -3.5, 0, 3.5, 3.5]),
        ("encoder", QuantConfig("binary"), [2, -2, 2, -2, -2, 2, 2, 2]),
        ("decoder", QuantConfig("binary", scale="head"), [0.5, -0.5] * 2 + [-3.5, 3.5, 3.5, 3.5]),
        ("encoder", QuantConfig("int4"), [1.4, -1.6 / 7, 0, -0.4, -7, 0.6, 4, 2.1]),
        ("decoder", QuantConfig("int4"), [1, -0.3, 0, -0.3, -7, 0.6, 4, 2.1]),
        (
            "decoder",
            QuantConfig("binary", decoder="int8"),
            torch.tensor([[25, -12], [0, -24], [-127, 42], [76, 127]])
            * torch.tensor([7, 2.1])
            / 127,
        ),
    ],
)
def test_worked_values(name, quant, expected):
    master = WEIGHTS.flatten(0, 1) if name == "decoder" else WEIGHTS
    values = quantize(name, master, quant, Share(range(2), range(2))).values()
    torch.testing.assert_close(values.flatten(), torch.as_tensor(expected).flatten().float())


@pytest.mark.parametrize("kind", FORMATS)
def test_zero_weights_stay_zero(kind):
    values = quantize("encoder", 0 * WEIGHTS, QuantConfig(kind), Share(range(2), range(2))).values()
    assert values.eq(0).all()


def by_hand(model, tokens, levels):
    """One row through the equations, a token at a time, with ternary weights."""

    def norm(x):
        return F.layer_norm(x, x.shape[-1:])

    def through(x, value):
        return x + (value - x).detach()

    def rounded(x):
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / levels
        return through(x, (x / step).round() * step)

    encoder, encoder_v, decoder = (
        through(w, w.abs().mean() * (w / w.abs().mean()).round().clamp(-1, 1))
        for w in map(model.get_parameter, MATRICES)
    )
    heads, width, n = encoder.shape
    states, logits = [encoder.new_zeros(heads, n, width)] * model.n_layer, []
    for t, token in enumerate(tokens):
        v, turn = norm(model.embed(token))[None], rotation_table(t, 1, range(n), n, 65536, encoder)
        for layer in range(model.n_layer):
            x = F.threshold(rounded(v) @ encoder, 1e-12, 0)
            q = rope(x, turn)
            y = F.threshold(rounded(norm(q @ states[layer])) @ encoder_v, 1e-12, 0)
            states[layer] = states[layer] + q.mT @ v
            v = norm(v + norm(rounded((x * y).view(1, -1)) @ decoder))
        logits.append(v @ model.lm_head)
    return torch.cat(logits)


def test_bitnet_is_the_equations_with_a_straight_through_gradient():
    model = dragon(QuantConfig("ternary", activations="int8"), seed=1)[1].double()
    found = []
    for logits in (model(TOKENS[:1])[0], by_hand(model, TOKENS[0], 127)):
        loss = F.cross_entropy(logits, TOKENS[1])
        found.append([logits, *torch.autograd.grad(loss, list(model.parameters()))])
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize("executor", ["chunked", "dense", "recurrent"])
@pytest.mark.parametrize("activations", ["int8", "int4"])
@pytest.mark.parametrize("kind", FORMATS)
def test_no_output_depends_on_a_later_token_or_another_row(kind, activations, executor):
    _, model = dragon(QuantConfig(kind, activations=activations, saved="int8"), executor)
    changed = (TOKENS + 1) % 19
    changed[1, :7] = TOKENS[1, :7]
    ours, theirs = model(TOKENS)[1], model(changed)[1]
    assert torch.equal(ours[:7], theirs[:7])
    assert not torch.equal(ours[7], theirs[7])


@given(
    st.lists(st.sampled_from(["none", *FORMATS]), min_size=3, max_size=3),
    st.sampled_from(["tensor", "head"]),
    st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 40)),
    st.integers(0, 999),
)
def test_unpacked_masters_quantize_to_the_same_bits(kinds, scale, sizes, seed):
    heads, width, pairs = sizes
    config = DragonConfig(n_embd=width, n_head=heads, n_neurons=2 * heads * pairs)
    config.quant = QuantConfig("none", *kinds, scale=scale)
    weights = build_model(config, 5, seed).state_dict()
    packed, values = pack_weights(config, weights), effective_weights(config, weights)
    masters = unpack_weights(config, packed, "file")
    for ours, theirs in (
        (pack_weights(config, masters), packed),
        (effective_weights(config, masters), values),
        (unpack_weights(config, packed, "file", into=DragonConfig()), values),
    ):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for name in config.quant.formats:
        size = packed[f"{name}.codes"].nbytes + packed[f"{name}.scales"].nbytes
        assert packed_bytes(config, name) == size


def test_the_packed_bytes_are_as_documented():
    config = DragonConfig(n_embd=2, n_head=2, n_neurons=4, quant=QuantConfig(encoder="ternary"))
    packed = pack_weights(config, {"encoder": WEIGHTS})
    assert packed["encoder.codes"].tolist() == [0b01_01_01_10, 0b10_10_01_00]
    assert packed["encoder.scales"].tolist() == [[[2.0]]]
    packed["encoder.codes"] = packed["encoder.codes"][:1]
    with pytest.raises(UsageError, match="file is damaged: its encoder"):
        unpack_weights(config, packed, "file")


@given(st.integers(1, 100), st.integers(0, 99))
def test_an_int8_state_is_within_half_of_its_blocks_step(width, seed):
    generator = torch.Generator().manual_seed(seed)
    state = torch.randn(2, 2, 3, width, generator=generator) * torch.logspace(-6, 3, width)
    state[0, 0] = 0
    codes, scales = packed = pack_state(state, "int8")
    assert codes.dtype == torch.int8 and scales.shape == (2, 2, 3, -(-width // 32))
    for block, found in zip(state.split(32, -1), unpack_state(packed).split(32, -1), strict=True):
        assert ((found - block).abs() <= block.abs().amax(-1, keepdim=True) / 253).all()
    part = pack_state(state[1:, :1, 2:], "int8")  # a rank's share
    assert all(torch.equal(x, y[1:, :1, 2:]) for x, y in zip(part, packed, strict=True))
