"""A subclass, a mixer of one's own and an edit of the source each run, or are refused."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import dragon_exp
from dragon_exp import Dragon, UsageError
from dragon_exp.cli import main
from dragon_exp.models.build import build_model
from dragon_exp.step.recompute import recompute
from tests.kernels.test_executors import assert_within
from tests.models.dragon import variants
from tests.parallel.test_matrix import LAYOUTS, check
from tests.support import ROOT, Run, assert_identical, assert_same_result

VARIANT = "model._target_=gated_residual.GatedResidual"
MIXER = "model.mixer._target_=delta_rule.DeltaRule"
ONE_STEP = "trainer.max_steps=1"


def own(name):
    return f"model._target_={variants.__name__}.{name}"


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "layer")


@pytest.mark.parametrize("code", [VARIANT, MIXER])
@pytest.mark.parametrize(
    "execution", ["parallel=fsdp", "parallel=gpipe", "memory.recompute_every=3", "memory=lean"]
)
def test_the_examples_give_the_one_process_result(lab, shared_lab, code, execution):
    run = check(lab, shared_lab, [code], [execution])
    stock = shared_lab.reference().series("train/grad_norm")
    assert run.series("train/grad_norm") != pytest.approx(stock, rel=3e-3)


@pytest.mark.parametrize(
    ("experiment", "execution"),
    [
        ([own("Halved")], ["parallel=ddp", "memory.recompute_every=1"]),
        ([own("LearnedNorm")], ["parallel=fsdp"]),
        ([own("Tied")], LAYOUTS["gpipe"]),
        ([own("Tied")], LAYOUTS["tensor"]),
        ([own("Convolved")], LAYOUTS["interleaved"]),
        (["model=gpt_tiny", own("BiasedGpt"), "+model.bias=0.1"], LAYOUTS["gpipe"]),
    ],
)
def test_a_subclass_gives_the_one_process_result(lab, shared_lab, experiment, execution):
    check(lab, shared_lab, experiment, execution)


@pytest.mark.parametrize("preset", ["gated_residual", "delta_rule"])
def test_an_example_streams_continues_shows_neurons_and_needs_trust(lab, preset, capsys):
    def train(*more, name="run"):
        keys = [f"model={preset}", "task=lm_stream", f"data.path={lab.text}", "task.stretch=4"]
        keys = lab.overrides(*keys, "callbacks=neurons", "trainer.max_steps=3", *more, name=name)
        assert main(["--config-dir", str(ROOT / "examples" / "layer"), *keys]) == 0
        return Run(lab.folder / name)

    train("trainer.stop_at=2")
    assert_identical(run := train(), train(name="whole"))
    assert run.series("neurons/state_norm")[3] > 0
    reason = {"gated_residual": "has its own layer", "delta_rule": "the mixer is DeltaRule"}[preset]
    assert reason in run.read("spec.json")["kernel"]["executor_reason"]
    with pytest.raises(UsageError, match="trust-code"):
        dragon_exp.load(run.path)
    assert main(["--config-path", str(run.path), f"run.root={lab.folder}", "run.name=copy"]) == 2
    assert "--trust-code" in capsys.readouterr().err
    assert_generates_as_forward(dragon_exp.load(run.path, trust_code=True))


def assert_generates_as_forward(trained):
    tokens = torch.tensor([trained.tokenizer.encode("the dr")])
    for _ in range(8):
        tokens = torch.cat([tokens, trained.model(tokens)[:, -1:].argmax(-1)], 1)
    expected = trained.tokenizer.decode(tokens[0, 6:].tolist())
    assert trained.generate("the dr", 8, temperature=0) == expected


@pytest.mark.parametrize(
    "code", [own("Convolved"), f"model.mixer._target_={variants.__name__}.Sum"]
)
def test_generation_follows_forward(shared_lab, code):
    trained = dragon_exp.load(shared_lab.reference(code).path, trust_code=True)
    assert_generates_as_forward(trained)
    assert bool(trained.model.withdrawn) == ("Convolved" in code)


def test_a_subclass_starts_from_the_stock_weights_but_for_those_that_it_sets(lab):
    def weights(*keys):
        return build_model(lab.config(*keys).model, 256, 0).state_dict()

    stock, changed = weights(), weights(own("LearnedNorm"))
    assert [name for name in stock if not stock[name].equal(changed[name])] == ["decoder"]
    assert changed["decoder"].unique().tolist() == [0.25]
    assert changed["norm.weight"].unique().tolist() == [1]
    run = lab.train(own("LearnedNorm"), ONE_STEP)
    assert (run.tensors()["decoder"] - 0.25).abs().max() < 0.02
    assert (run.tensors()["norm.weight"] != 1).all()


@pytest.mark.parametrize("saver", ["lean", "recompute", "recompute with state"])
def test_recomputation_repeats_a_subclasss_random_numbers(saver):
    def gradients(saves):
        torch.manual_seed(0)
        model, tokens = variants.Noisy(11, 2, 8, 2, 16), torch.randint(11, (2, 9))
        model.lean = saves and saver == "lean"
        if saves and saver != "lean":
            recompute(model, 1)
        out = (
            model.advance(tokens, model.initial_state(2))[0] if "state" in saver else model(tokens)
        )
        out.sin().sum().backward()
        return {name: p.grad for name, p in model.named_parameters()}

    assert_within(1e-6, gradients(True), gradients(False))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            [own("OwnForward"), "parallel=gpipe"],
            "stages of OwnForward do not give what its forward",
        ),
        ([own("OwnForward"), "memory.recompute_every=1"], "recompute_every does not work with"),
        ([own("Skipping"), "parallel=gpipe"], "pass nothing between them but the stream"),
        ([own("Convolved"), "task=lm_stream"], "read earlier tokens only in a mixer"),
        ([own("Convolved"), "callbacks=neurons"], "callbacks=neurons does not work with"),
        ([own("Bare"), "model.dropout=0", "callbacks=neurons"], "does not call both layer.mix"),
        ([own("Bare")], "model.dropout has no effect on Bare"),
        ([own("Noisy"), "model.activation=gelu"], "model.activation has no effect on Noisy"),
        ([MIXER, "model.decay=alibi"], "model.decay has no effect"),
        ([own("Halved"), "parallel=tensor"], "Halved has its own layer, and only the built-in"),
        ([own("Halved"), "model.quant.saved=int8"], "need the stock layer, and Halved has"),
        ([own("Halved"), "model.executor=fused"], "no kernels for this layer: Halved has"),
        ([own("Halved"), "+model.mixr=1"], "Halved has no option mixr. Did you mean mixer"),
        ([own("Picky")], "should take ..keys"),
        ([own("BiasedGpt")], "not a subclass of dragon_exp.Dragon"),
        ([MIXER, "parallel=tensor"], "does not split model.mixer=delta_rule.DeltaRule"),
        ([f"model.mixer._target_={variants.__name__}.WrongChunk"], "token and chunk of WrongChunk"),
        (["model.mixer._target_=torch.nn.Identity"], "must be a subclass of dragon_exp.Mixer"),
        (["model.mixer._target_=dragon_exp.Mixer"], "needs the methods state_shapes"),
        (["model=gpt_tiny", own("BiasedGpt"), "memory=lean"], "memory.lean is for Dragon's"),
    ],
)
def test_what_own_code_cannot_get_is_refused(lab, keys, message):
    with pytest.raises(UsageError, match=message):
        lab.train(f"data.path={lab.text}", *keys)
    assert not (lab.folder / "run").exists()


def test_code_that_cannot_be_rehearsed_trains_with_a_warning(lab, caplog):
    run = lab.train(own("FixedLength"), ONE_STEP, f"data.path={lab.text}", "data.val_max_tokens=32")
    assert run.summary["status"] == "finished"
    assert "does not run on a few tokens on the CPU" in caplog.text


def test_a_method_that_is_replaced_later_takes_effect(monkeypatch):
    torch.manual_seed(0)
    model, tokens = Dragon(11, 2, 8, 2, 16), torch.randint(11, (2, 9))
    gelu = Dragon(11, 2, 8, 2, 16, activation="gelu")
    gelu.load_state_dict(model.state_dict())
    expected = gelu(tokens)
    monkeypatch.setattr(Dragon, "activation", lambda _, x: torch.nn.functional.gelu(x))
    assert torch.equal(model(tokens), expected)


EDITS = {
    "the gate": ("model.py", "layer.drop(x * y)", "layer.drop(x * y.square())"),
    "a gradient": ("model.py", "layer.mix(x, u, state)", "layer.mix(x, u.detach(), state)"),
    "the norm": ("model.py", "eps=1e-5", "eps=1e-6"),
    "the mixer": ("mixers/linear.py", ".tril(-1)", ".tril(0)"),
    "the recurrence": ("mixers/linear.py", "return q @ rho, (", "return 2 * q @ rho.square(), ("),
    "the rotation": ("layer.py", "x * cos + partners", "x * cos - partners"),
    "a comment": ("model.py", "# which neurons fire", "# the firing"),
}
PROBE = """
import importlib, json, pathlib, sys, torch
for name, (file, old, new) in json.loads(sys.argv[1]).items():
    path = pathlib.Path("dragon_exp/models/dragon", file)
    source = path.read_text()
    assert old in source, name
    path.write_text(source.replace(old, new))
    for loaded in [m for m in sys.modules if m.startswith("dragon_exp.models")]:
        del sys.modules[loaded]
    dragon = importlib.import_module("dragon_exp.models.dragon.model").Dragon(11, 2, 8, 2, 16)
    print(name, dragon.executor_on(torch.device("cpu"))[0], sep=": ")
    path.write_text(source)
"""


def test_an_edit_of_the_source_is_the_model_that_trains(lab, shared_lab):
    """The copy of the package in the current folder is the one that Python imports."""
    package = lab.folder / "dragon_exp"
    shutil.copytree(ROOT / "dragon_exp", package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "conf", lab.folder / "conf")
    command = [sys.executable, "-B", "-c", PROBE, json.dumps(EDITS)]
    found = subprocess.check_output(command, cwd=lab.folder, text=True, env=os.environ)
    expected = [f"{name}: {'chunked' if name == 'a comment' else 'autograd'}" for name in EDITS]
    assert found.splitlines() == expected

    source = package / "models" / "dragon" / "model.py"
    source.write_text(source.read_text().replace('"relu": torch.relu', '"relu": F.silu'))
    output = lab.start("memory.recompute_every=1").communicate()[0]
    assert "without the fast kernels: the layer's source was edited" in output
    assert_same_result(Run(lab.folder / "run"), shared_lab.reference("model.activation=silu"))


def test_the_command_that_a_sweep_suggests_opens_its_own_code(lab, capsys):
    keys = lab.overrides(MIXER, ONE_STEP)
    assert main(["-m", "--config-dir", str(ROOT / "examples" / "layer"), *keys]) == 0
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert main(words[words.index("eval") :]) == 0
