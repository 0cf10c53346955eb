"""Arithmetic in interpolations."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.config.arithmetic import register_resolvers
from dragon_exp.runs.folder import RunFolder


def value(text):
    register_resolvers()
    return OmegaConf.create({"x": text}).x


@given(st.integers(-999, 999), st.floats(0.01, 99))
def test_each_resolver_agrees_with_python(a, b):
    pairs = {"add": a + b, "sub": a - b, "mul": a * b, "div": a / b, "min": min(a, b)}
    for name, wanted in (pairs | {"max": max(a, b)}).items():
        assert value(f"${{{name}:{a},{b}}}") == pytest.approx(wanted, abs=1e-9)
    for function in (math.sqrt, math.floor, math.ceil, round):
        assert value(f"${{{function.__name__}:{b}}}") == function(b)
    assert value(f"${{pow:{b},-0.5}}") == b**-0.5


def test_overrides_need_no_quotes_and_decimals_are_exact():
    config = dragon_exp.compose(
        [
            "model.n_embd=100",
            "optimizer.lr=${div:0.5,${model.n_embd}}",
            "trainer.max_steps=${mul:${model.n_embd},0.07,${add:1,${seed}}}",
            "groups.embed.lr_scale=${sqrt:${model.n_embd}}",
            "run.name=wide-${mul:2,${model.n_embd}}",
        ]
    )
    assert (config.optimizer.lr, config.trainer.max_steps) == (0.005, 7)
    assert (config.groups.embed.lr_scale, config.run.name) == (10, "wide-200")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("${div:1,${seed}}", r"\$\{div:1,0\} has no finite value"),
        ("${pow:10,1e9}", "no finite value"),
        ("${mul:1e200,1e200}", "no finite value"),
        ("${sqrt:-1}", "no finite value"),
        ("${mul:2,${model.name}}", "two or more numbers"),
        ("${sub:3,2,1}", "two numbers"),
        ("${div:7,2}", "must be a whole number"),
        ("${eval:'1+1'}", "eval"),
    ],
)
def test_what_has_no_value_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        dragon_exp.compose([f"trainer.max_steps={text}"])


def test_a_sweep_ties_the_rate_and_the_steps_to_the_width(lab):
    rates = "optimizer.lr=${div:0.16,${model.n_embd}},${div:${add:1,1},${model.n_embd}}"
    tied = [rates, "trainer.max_steps=${div:${model.n_embd},8}", "model.n_layer=1"]
    assert main(["-m", *lab.overrides("model.n_embd=8,16", *tied)]) == 0
    configs = [RunFolder(file.parent).config() for file in lab.folder.glob("run/*/spec.json")]
    found = sorted((x.model.n_embd, x.trainer.max_steps, x.optimizer.lr) for x in configs)
    assert found == [(8, 1, 0.02), (8, 1, 0.25), (16, 2, 0.01), (16, 2, 0.125)]
