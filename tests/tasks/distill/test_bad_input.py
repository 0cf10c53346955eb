"""Distillation's cases of the shared tests of bad input."""

from dragon_exp.cli import main
from dragon_exp.config.schema import Config
from dragon_exp.data.config import TextConfig
from dragon_exp.tasks.distill.config import DistillConfig
from tests.cli import test_one_line_errors
from tests.config import test_odd_values
from tests.launch.test_others_runs import assert_download_needs_consent


def test_too_many_crops_are_refused(tmp_path, monkeypatch, capsys):
    case = "task=distill data.crops=1e12", "data.crops must be below"
    test_odd_values.test_one_line_and_no_folder(tmp_path, monkeypatch, capsys, *case)


def test_a_teachers_path_that_cannot_be_looked_up(lab, shared_lab, capsys, monkeypatch):
    check = test_one_line_errors.test_a_path_that_cannot_be_looked_up
    check(lab, shared_lab, "task=distill task.teacher={path}", capsys, monkeypatch)


def test_a_stored_teacher_needs_its_readers_word_or_a_cached_copy(tmp_path, monkeypatch):
    config = Config(data=TextConfig(cache_dir=str(tmp_path)), task=DistillConfig())
    assert_download_needs_consent(config, "task.teacher", tmp_path, monkeypatch)


def test_eval_refuses_a_teacher_for_a_language_model(shared_lab, capsys):
    assert main(["eval", str(shared_lab.reference().path), "task.teacher=vits"]) == 2
    assert "only to distill" in capsys.readouterr().err
