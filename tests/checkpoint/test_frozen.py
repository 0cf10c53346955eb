"""Weights that never train are stored once a run."""

import errno
import shutil
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import dragon_exp
from dragon_exp.checkpoint import frozen
from tests.support import assert_identical

SLOW = pytest.mark.slow
KEYS = ["freeze=layers", "checkpoint.every=2", "checkpoint.keep_last=9", "trainer.max_steps=6"]


class Nudge(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 3:
            module.model.decoder.data += 1


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(frozen, "LEAST_VALUES", 0)


def copies(run):
    return len({path.stat().st_ino for path in run.path.glob("checkpoints/step-*/frozen*")})


@pytest.mark.parametrize(
    "more",
    [
        [],
        pytest.param(["checkpoint.format=sharded", "checkpoint.async_write=true"], marks=SLOW),
        pytest.param(["callbacks=swa"], marks=SLOW),
    ],
)
def test_each_checkpoint_opens_alone_and_has_what_one_file_would(lab, monkeypatch, more):
    plain = lab.train(*KEYS, *more, name="plain")
    assert copies(plain) == 0
    assert plain.read("checkpoints/last/checkpoint.json")["checkpoint_format"] < 3
    monkeypatch.setattr(frozen, "LEAST_VALUES", 0)
    lab.train(*KEYS, *more, "trainer.stop_at=5")
    run = lab.train(*KEYS, *more)
    assert_identical(run, plain)
    assert copies(run) == 1 and len(run.checkpoints) == 4
    assert run.read("checkpoints/last/checkpoint.json")["checkpoint_format"] == 3
    moved = shutil.move(run.path / "checkpoints" / run.checkpoints[1], lab.folder / "moved")
    shutil.rmtree(run.path)
    expected = plain.tensors(checkpoint="step-00000004")
    assert all(x.equal(expected[k]) for k, x in dragon_exp.load(moved).model.state_dict().items())


def test_a_frozen_weight_that_a_callback_changes_is_written_again(lab, any_size):
    run = lab.train(*KEYS, f"callbacks.nudge._target_={__name__}.Nudge")
    first, last = (run.tensors(checkpoint=run.checkpoints[i])["decoder"] for i in (0, -1))
    assert copies(run) == 2 and last.equal(first + 1)


def test_a_disk_without_hard_links_gets_copies(lab, any_size, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert copies(lab.train(*KEYS)) == 3
