import io
import sys

import pytest
from lightning.pytorch import Callback
from matplotlib.image import imread

from dragon_exp.training.callbacks.curve import text_chart
from tests.support import assert_identical


def test_a_column_is_as_high_as_its_loss():
    lines = text_chart([10, 20, 30], [3.0, 2.0, 1.0]).splitlines()
    assert lines[0] == "Training loss, from step 10 to 30:"
    assert lines[1:] == [
        "       3 |█",
        *["         |█"] * 2,
        "         |█▁",
        *["         |██"] * 3,
        "       1 |██▁",
    ]


def test_a_long_or_flat_curve_fits():
    assert max(map(len, text_chart(range(999), range(999)).splitlines())) == 70
    assert text_chart([1], [2.0]).endswith("2 |▁")


def test_the_curve_is_drawn_and_changes_no_result(lab, capsys):
    run = lab.train("callbacks.curve.every=5", "parallel=single")
    out = capsys.readouterr().out
    assert out.count("Training loss, from step 1 to 12:") == 1 and "curve.png" in out
    assert imread(run.path / "curve.png").shape[:2] == (420, 840)
    assert_identical(run, lab.reference())


class SeesPicture(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.log("own/has_picture", float((module.folder.path / "curve.png").exists()))


@pytest.mark.parametrize(("every", "steps"), [("5", [6, 7, 8]), ("null", [])])
def test_every_draws_the_picture_while_the_run_goes_on(lab, every, steps):
    watcher = f"callbacks.watcher._target_={__name__}.SeesPicture"
    run = lab.train(watcher, f"callbacks.curve.every={every}", "trainer.max_steps=8")
    assert [step for step, seen in run.series("own/has_picture").items() if seen] == steps


def test_a_terminal_without_utf8_gets_the_chart_in_ascii(lab, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    lab.train("callbacks=curve", "callbacks.samples=null")
    written = terminal.buffer.getvalue().decode()
    assert "|#" in written and "\\u" not in written
