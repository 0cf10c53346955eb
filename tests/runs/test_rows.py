"""metrics.jsonl as a kill or an editor leaves it, and long ones."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest

from dragon_exp.compare.charts import read_curves
from dragon_exp.runs.folder import RunFolder
from tests.support import ROOT, assert_identical

NOT_ROWS = ["{}", "[]", "3", "null", '{"step": null}', '{"step": "4"}', '{"step": true}', ""]
NOT_ROWS += ['{"step": ' + "9" * 400 + "}", "[" * 5000]


def killed(path, rows):
    stored = ROOT / "tests" / "stored" / "0.1" / "run"
    folder = RunFolder(shutil.copytree(stored, path, ignore=shutil.ignore_patterns("checkpoints")))
    folder.update_summary(status="running")
    folder.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def validated(step, loss):
    return {"step": step, "val/loss": loss, "val/bits_per_byte": loss}


def test_only_a_trained_models_last_validation_is_its_final_loss(tmp_path, command):
    start = validated(0, 5.5)
    killed(tmp_path / "early", [start, {"step": 3, "train/loss": 5.0}])
    killed(tmp_path / "later", [start, validated(4, 6.0), validated(8, 7.0), {"step": 9}])
    killed(tmp_path / "nan", [start, validated(4, 3.0), validated(8, None)])
    keys = ("name", "step", "final_loss", "bits_per_byte", "best_loss")
    assert [tuple(run[key] for key in keys) for run in command("compare", tmp_path)["runs"]] == [
        ("later", 9, 7.0, 7.0, 6.0),
        ("early", 3, None, None, None),
        ("nan", 8, None, None, 3.0),
    ]


def test_a_whole_last_row_needs_no_line_break(tmp_path, command):
    folder = killed(tmp_path / "run", [])
    folder.metrics_file.write_text(json.dumps(validated(4, 3.0)))
    assert command("compare", tmp_path)["runs"][0]["final_loss"] == 3.0


def test_lines_that_are_not_rows_stop_neither_compare_nor_a_resume(lab, shared_lab, command):
    folder = RunFolder(lab.train("trainer.stop_at=4").path)
    before = command("compare", folder.path)
    junk = "\n".join(NOT_ROWS) + "\n"
    folder.metrics_file.write_text(junk + folder.metrics_file.read_text() + junk)
    folder.samples_file.write_text(junk)
    before["runs"][0]["problem"] = "Lines of metrics.jsonl that are not rows: 18, from line 1 on"
    assert command("compare", folder.path, "--html", lab.folder / "page.html") == before
    assert_identical(lab.train(), shared_lab.reference())


def test_a_long_curve_is_averaged_down():
    rows = ({"step": step, "train/loss": 2.0 * step} for step in range(1000))
    curves = read_curves(rows, ["train/loss", "val/loss"])
    assert curves["train/loss"][:, 0] == pytest.approx(np.arange(2, 1000, 5))
    assert curves["train/loss"][:, -1] == pytest.approx(np.arange(4, 2000, 10))
    assert curves["val/loss"].shape == (0, 4)


def test_the_page_keeps_no_runs_rows(tmp_path, command):
    def peak(length):
        rows = [{"step": step, "train/loss": 1 / (step + 1)} for step in range(length)]
        for run in range(5):
            killed(tmp_path / str(length) / str(run), rows)
        tracemalloc.start()
        try:
            command("compare", tmp_path / str(length), "--html", tmp_path / "page.html")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    command(
        "compare", killed(tmp_path / "warm", [validated(1, 1.0)]).path, "--html", tmp_path / "a"
    )
    assert peak(3000) - peak(200) < 2**20  # the rows take 5 MiB
