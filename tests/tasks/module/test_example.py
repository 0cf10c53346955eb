"""examples/image_classifier, which knows only Lightning."""

import ast
import signal

import pytest
import torch
from torch.testing import assert_close

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.launch.local_ranks import start_fork_server
from tests.own_code import fault
from tests.support import ROOT, Run, assert_identical, assert_same_result
from tests.tasks.module.support import plain_fit

EXAMPLE = ROOT / "examples" / "image_classifier"
TINY = [
    *("experiment=shapes", "model.width=2", "data.size=40", "data.batch_size=8", "logger=none"),
    *("trainer.max_epochs=3", "trainer.val_every=4", "trainer.log_every=1"),
    "trainer.accelerator=cpu",
]
THAWING = "groups.backbone.freeze_until=5"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)


def train(folder, *overrides):
    config = dragon_exp.compose([*TINY, *overrides, f"run.dir={folder}"], config_dir=EXAMPLE)
    return Run(dragon_exp.train(config).dir)


def test_it_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse((EXAMPLE / "classifier.py").read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
    assert {name.partition(".")[0] for name in names} == {"lightning", "torch", "torchmetrics"}


def test_a_plain_trainer_gives_the_same_weights(tmp_path):
    run = train(tmp_path / "run")
    model, logged = plain_fit(run)
    assert_close(run.tensors(), dict(model.state_dict()), rtol=0, atol=0)
    for name in ("val/loss", "val/accuracy", "train/accuracy_step", "train/accuracy_epoch"):
        assert [x for step, x in run.series(name).items() if step] == pytest.approx(logged[name])


def test_a_sweep_under_fsdp_thaws_the_backbone(tmp_path):
    swept = [THAWING, "parallel=fsdp", "model.lr=0,0.01", f"run.dir={tmp_path}/all"]
    assert main(["-m", "--config-dir", str(EXAMPLE), *TINY, *swept]) == 0
    still, run = (Run(file.parent) for file in sorted(tmp_path.glob("all/*/spec.json")))
    assert run.read("spec.json")["layout"]["world_size"] == 2
    frozen = train(tmp_path / "single", THAWING, "trainer.stop_at=5").tensors()
    moved = [name for name, x in still.tensors().items() if not x.equal(frozen[name])]
    assert moved == ["head.bias", "head.weight"]
    whole = train(tmp_path / "single", THAWING)
    assert not any(torch.equal(x, frozen[name]) for name, x in whole.tensors().items())
    assert_same_result(run, whole)
    assert run.series("val/accuracy") == pytest.approx(whole.series("val/accuracy"))


@pytest.mark.slow
def test_its_metrics_reach_wandb(tmp_path):
    run = train(tmp_path / "run", "logger=wandb")
    [history] = run.path.glob("wandb/**/offline-run-*/*.wandb")
    assert b"val/accuracy" in history.read_bytes()


def test_a_killed_run_resumes_exactly(tmp_path):
    own = [THAWING, "checkpoint.every=3", "data.workers=1"]
    arguments = (tmp_path / "run", *own, *fault("SIGKILL", 8))
    process = start_fork_server().Process(target=train, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    run = train(tmp_path / "run", *own)
    assert "Continuing from step 6" in (run.path / "train.log").read_text()
    assert_identical(run, train(tmp_path / "whole", THAWING))
