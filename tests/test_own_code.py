"""Users' models, data, tasks, optimizers and callbacks, through the same contracts as ours."""

import shlex
import sys

import pytest
import torch

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from tests.support import assert_identical, assert_same_result

BIGRAM = ["model=custom", "model._target_=tests.own_code.Bigram", "+model.width=6"]
REGRESSION = [
    *("model=custom", "model._target_=torch.nn.Linear"),
    *("+model.in_features=2", "+model.out_features=1"),
    *("data=custom", "data._target_=tests.own_code.Points"),
    *("task=custom", "task._target_=tests.own_code.Regression"),
    *("optimizer=custom", "optimizer._target_=torch.optim.RMSprop", "+optimizer.momentum=0.5"),
    *("groups.bias.freeze_until=5", "callbacks=default"),
]
COUNTER = "callbacks.counter._target_=tests.own_code.Counter"


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("own", [BIGRAM, REGRESSION], ids=["model", "everything"])
def test_own_code_resumes_on_another_layout(lab, shared_lab, own, layout):
    lab.train(*own, "trainer.stop_at=3")
    lab.train(*own, f"parallel={layout}", "data.micro_batch_size=2", "trainer.stop_at=9")
    run, reference = lab.train(*own), shared_lab.reference(*own)
    assert_same_result(run, reference)
    for key in ("train/error", "val/error"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-4)
        assert bool(run.series(key)) == (own is REGRESSION)


def test_a_tasks_state_is_saved(lab):
    lab.train(*REGRESSION, "trainer.stop_at=5")
    assert list(lab.train(*REGRESSION).tensors("extra").values()) == [12]


def test_torchs_own_dropout_and_a_callbacks_state_resume_exactly(lab):
    own = [*BIGRAM, "+model.dropout=0.5", COUNTER]
    whole = lab.train(*own, name="whole")
    lab.train(*own, "trainer.stop_at=5")
    assert_identical(lab.train(*own), whole)
    assert whole.series("own/updates") == whole.series("own/global_step")
    assert whole.series("own/updates") == {step: step for step in range(1, 13)}


def test_a_callback_can_end_the_run(lab):
    run = lab.train(COUNTER, "callbacks.counter.stop_at=6")
    assert (run.summary["status"], run.summary["stop_reason"]) == ("finished", "callback")
    assert list(run.series("val/loss")) == [0, 4, 6]


def test_lightnings_own_early_stopping_works(lab):
    keys = {"_target_": "lightning.pytorch.callbacks.EarlyStopping", "monitor": "val/loss"}
    keys |= {"mode": "max", "patience": 1}
    run = lab.train(*(f"callbacks.stop.{key}={value}" for key, value in keys.items()))
    assert (run.summary["step"], run.summary["stop_reason"]) == (8, "callback")


def test_stored_code_is_imported_only_when_trusted(shared_lab, lab, capsys):
    path = str(shared_lab.reference(*BIGRAM).path)
    for command in (["eval", path], ["generate", path], [f"run.init_from={path}"], ["-cp", path]):
        assert main(command) == 2
        assert "--trust-code" in capsys.readouterr().err
    out = lab.folder / "own.safetensors"
    assert main(["export", path, "--out", str(out)]) == 0
    with pytest.raises(UsageError, match="trust_code"):
        dragon_exp.load(out)
    assert len(dragon_exp.load(out, trust_code=True).generate("a", 5, top_k=1)) > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel=gpipe"], "offers stages"),
        (["parallel=tensor"], "offers split_axes"),
        (["memory.recompute_every=1"], "offers stages"),
        (["optimizer=muon"], "optimizer.match"),
        (["+model.widht=3"], "unexpected keyword argument 'widht'"),
        (["model._target_=tests.own_code.Missing"], "Cannot load model._target_"),
        (["+model.api_key=abc"], "would be stored with the run"),
        (["task=custom", "task._target_=tests.own_code.Points"], r"loss\(model, batch\)"),
    ],
)
def test_what_own_code_does_not_offer_is_refused(lab, overrides, message):
    with pytest.raises(UsageError, match=message):
        lab.train(*BIGRAM, *overrides)
    assert not (lab.folder / "run").exists()


def test_the_printed_commands_work_for_own_code(lab, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (lab.folder / "pasted_model.py").write_text("from tests.own_code import Bigram")
    own = lab.overrides("model=custom", "model._target_=pasted_model.Bigram")
    assert main(["--config-dir", str(lab.folder), *own]) == 0
    lines = capsys.readouterr().out.partition("Next:\n")[2].splitlines()
    for line in lines:
        sys.path[:] = [each for each in sys.path if each != str(lab.folder)]
        sys.modules.pop("pasted_model", None)
        assert main(shlex.split(line)[3:]) == 0
    assert len(lines) == 3


def test_a_config_dir_adds_choices(tmp_path):
    (tmp_path / "my conf, é" / "model").mkdir(parents=True)
    file = tmp_path / "my conf, é" / "model" / "mine.yaml"
    file.write_text("_target_: tests.own_code.Bigram\r\nwidth: 5\r\n", encoding="utf-8-sig")
    config = dragon_exp.compose(["model=mine", "model.width=7"], config_dir=file.parents[1])
    assert config.model == {"_target_": "tests.own_code.Bigram", "width": 7}


def test_every_public_name_exists():
    assert all(getattr(dragon_exp, name).__name__ == name for name in dragon_exp.__all__)


def test_deterministic_kernels_are_for_built_ins_unless_asked_for(lab, shared_lab):
    own = ["model=custom", "model._target_=tests.own_code.Unrepeatable", "trainer.max_steps=1"]
    assert shared_lab.reference().read("spec.json")["kernel"]["deterministic"]
    assert not lab.train(*own).read("spec.json")["kernel"]["deterministic"]
    with pytest.raises(dragon_exp.RunError, match="does not have a deterministic implementation"):
        lab.train(*own, "trainer.deterministic=true", name="held")
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.parametrize(("value", "is_held"), [("auto", True), ("false", False)])
def test_a_built_in_step_may_go_without_deterministic_kernels(lab, value, is_held):
    modes = set()

    def note(x):
        modes.add(torch.are_deterministic_algorithms_enabled())
        return x

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, note):
        lab.train(f"trainer.deterministic={value}", "trainer.max_steps=1")
    assert modes == {is_held}


def test_an_error_in_a_users_module_is_located(lab, monkeypatch):
    (lab.folder / "faulty.py").write_text("import torch\nclass Model(nn.Module): ...")
    monkeypatch.syspath_prepend(lab.folder)
    with pytest.raises(UsageError, match=r"'nn' is not defined. Correct .*faulty.py, line 2"):
        lab.train("model=custom", "model._target_=faulty.Model")


def test_the_smoke_preset_adds_no_key_to_your_own_data():
    own = ["debug=smoke", "data=custom", "data._target_=tests.own_code.Points"]
    assert "val_max_tokens" not in dragon_exp.compose(own).data
    assert dragon_exp.compose([*own, "+data.val_max_tokens=9"]).data.val_max_tokens == 9
