"""A run and an export that commit 0a8e807 stored still open. write.sh says how they were made."""

import shutil
from pathlib import Path

import pytest

import dragon_exp
from dragon_exp.cli import main
from tests.support import Run
from tests.test_stored_release import assert_all_compared, assert_continued

STORED = Path(__file__).parent / "stored" / "0a8e807"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy", symlinks=True))


def test_a_distilled_run_continues_and_its_export_has_its_weights(copy):
    exported = dragon_exp.load("distill.safetensors").model.state_dict()
    stored = Run("outputs/distill").tensors()
    assert exported.keys() == stored.keys() and all(stored[k].equal(exported[k]) for k in stored)
    assert main(["-cn", "distill", "run.name=distill"]) == 0
    assert_continued("distill", STORED)


def test_the_run_is_compared(copy, command):
    assert_all_compared(command, 1)


def test_a_students_export_is_evaluated_on_the_readers_images_and_teacher(tmp_path, command):
    keys = [f"data.path={STORED / 'images'}", f"task.teacher={STORED / 'teacher'}"]
    keys += ["task.features=live", f"data.cache_dir={tmp_path}"]
    found = command("eval", STORED / "distill.safetensors", "--device=cpu", *keys)
    expected = Run(STORED / "outputs" / "distill").series("val/loss")[4]
    assert found["val/loss"] == pytest.approx(expected, rel=1e-4)
    assert not (tmp_path / "features").exists()
