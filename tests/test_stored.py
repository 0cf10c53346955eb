"""What releases stored still opens. tests/stored/ holds their files, never to be remade.

Each folder has a run stopped at step 4 of 8, its data, its export, and the rows of the same run
uninterrupted. `0.1` also has the run in the sharded format. `0.1-stream` has carried state and a
packed export.
"""

import shutil
from pathlib import Path

import pytest

from dragon_exp.cli import main
from dragon_exp.runs.rows import read_rows
from tests.support import ROOT, Run
from tests.sweep.support import next_commands

STORED = ROOT / "tests" / "stored"
RUNS = sorted(file.parent.relative_to(STORED) for file in STORED.glob("*/*/config.yaml"))


@pytest.fixture(params=RUNS, ids=str)
def run(request, tmp_path, monkeypatch):
    """The run's name, in a copy of its folder, which is the current one."""
    folder, name = request.param.parts
    monkeypatch.chdir(shutil.copytree(STORED / folder, tmp_path / folder, symlinks=True))
    return name


def data():
    [file] = (each for each in Path().glob("*.*") if each.stem not in ("export", "uninterrupted"))
    return file.name


def uninterrupted(key):
    return {row["step"]: row[key] for row in read_rows(Path("uninterrupted.jsonl")) if key in row}


def test_a_stored_run_continues_to_its_releases_result(run, capsys):
    here = [f"run.dir={run}", "run.root=.", f"data.path={data()}", "parallel.devices=1"]
    assert main(["--config-path", run, *here]) == 0  # it stops where it was told to
    assert main(next_commands(capsys.readouterr().out)[0]) == 0
    assert "Continuing from step 4" in Path(run, "train.log").read_text()
    for key in ("train/loss", "val/loss"):
        assert Run(run).series(key) == pytest.approx(uninterrupted(key), rel=1e-4, abs=1e-6)


def test_a_stored_run_and_its_export_give_the_same_loss_and_text(run, command):
    both = (run, "export.safetensors")
    ours, exported = (command("eval", x, "--data", data(), "--device=cpu") for x in both)
    assert ours | {"path": 0} == pytest.approx(exported | {"path": 0}, rel=1e-5)
    # This is on all of the data.
    assert ours["val/loss"] == pytest.approx(uninterrupted("val/loss")[4], rel=0.02)
    ours, exported = (command("generate", x, "--prompt=1+2=", "--tokens=8") for x in both)
    assert ours["text"] == exported["text"] != ""
    [compared] = command("compare", run)["runs"]
    assert (compared["status"], compared["step"]) == ("stopped", 4)


def test_both_checkpoint_formats_are_compared(command):
    assert len(command("compare", STORED / "0.1" / "run", STORED / "0.1" / "sharded")["runs"]) == 2
