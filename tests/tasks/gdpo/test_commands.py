"""GDPO's presets, its plan, and its cases of the shared tests of bad input."""

import re

import pytest

import dragon_exp
from dragon_exp.cli import main
from tests.config import test_odd_values
from tests.config.test_config import config


def test_gdpo_starts_from_a_fine_tuning_rate_with_any_optimizer():
    gdpo = ["task=gdpo", "data=sudoku"]
    assert config(*gdpo).optimizer.lr == config(*gdpo, "optimizer=muon").optimizer.lr == 1e-4
    assert config(*gdpo, "optimizer.lr=0.5").optimizer.lr == 0.5


def test_rollouts_are_planned(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["experiment=sudoku_gdpo", "trainer.accelerator=cuda", "model.n_layer=1"]
    report = command("plan", *words)
    assert report["traced"] and report["memory"][0]["most"]["activations"] > 0


def test_a_huge_ratio_clip_is_refused(tmp_path, monkeypatch, capsys):
    case = "task=gdpo task.ratio_clip=1e300", "task.ratio_clip must be at most 1e+38"
    test_odd_values.test_one_line_and_no_folder(tmp_path, monkeypatch, capsys, *case)


def test_the_sudoku_bundle_is_refused_as_a_sweep(lab, capsys, monkeypatch):
    monkeypatch.chdir(lab.folder)
    assert main(lab.overrides("-m", "-cn", "sudoku")) == 2
    message = capsys.readouterr().err
    assert re.search("is a bundle. .* dragon_exp bundle .*sudoku.yaml", message)
    assert len(message) < 500 and not any(lab.folder.iterdir())


def test_eval_refuses_a_key_of_training(shared_lab, capsys):
    assert main(["eval", str(shared_lab.reference().path), "task.ratio_clip=1"]) == 2
    assert "eval cannot change" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("length", "message"),
    [("max_tokens=9", "needs rows of data.seq_len tokens"), ("max_epochs=1", "of a known size")],
)
def test_puzzles_have_no_length_in_tokens_or_epochs(tmp_path, length, message):
    overrides = ["data=sudoku", f"trainer.{length}", f"run.root={tmp_path}"]
    with pytest.raises(dragon_exp.UsageError, match=message):
        dragon_exp.train(dragon_exp.compose(overrides))
