"""Every kind of thing that commit 0a8e807 stored still opens. Its write.sh says how each was made.

`outputs` has runs stopped at step 4, and `whole` the rows of the same runs uninterrupted.
"""

import json
import shutil
from pathlib import Path

import pytest

from dragon_exp.cli import main
from tests.support import ROOT, Run
from tests.sweep.support import jobs_in, launches, statuses

STORED = ROOT / "tests" / "stored" / "0a8e807"
WRITTEN_AT = "/tmp/example"


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy", symlinks=True))
    # A sweep knows a job by its data's path too, so its record has to follow the data.
    for file in Path("outputs").glob("*/sweep.json"):
        file.write_text(file.read_text().replace(WRITTEN_AT, Path.cwd().as_posix()))


def assert_continued(name, stored=STORED):
    run, whole = Run(f"outputs/{name}"), Run(f"whole/{name}")
    assert "Continuing from step 4" in (run.path / "train.log").read_text()
    assert run.rows[:5] == Run(stored / "outputs" / name).rows
    assert_as_released(run, whole)
    return run


def assert_as_released(run, whole):
    for key in ("train/loss", "val/loss", "train/lr"):
        assert run.series(key) == pytest.approx(whole.series(key), rel=1e-4), key


def test_each_stateful_callback_takes_up_its_state():
    words = "run.name=callbacks data.val_path=digits.txt trainer.max_steps=12 trainer.val_every=2"
    words += " callbacks.early_stopping.patience=4 callbacks.early_stopping.min_delta=10"
    words += " callbacks.samples.tokens=4 callbacks.neurons.every=2 groups.embed.freeze_until=6"
    assert main(["-cn", "tiny", *words.split()]) == 0
    run = assert_continued("callbacks")
    # Early stopping had used half of its patience.
    assert (run.summary["stop_reason"], run.summary["step"]) == ("early_stopping", 8)
    # The clock goes on from where it was.
    seconds, step = run.series("perf/train_seconds"), run.series("perf/step_seconds")
    assert seconds[5] == pytest.approx(seconds[4] + step[5])
    # Step 6 validates worse than step 4, so it is not saved as a new best.
    assert "Saved step-00000006" not in (run.path / "train.log").read_text()
    assert run.checkpoints == ["step-00000004", "step-00000008"]


@pytest.mark.parametrize("layout", ["fsdp", "single"])
def test_a_sharded_checkpoint_continues(layout):
    assert len(list(Path("outputs/sharded/checkpoints/last").glob("*.distcp"))) == 2
    words = ["run.name=sharded", "checkpoint.format=sharded", "optimizer=muon"]
    assert main(["-cn", "tiny", *words, f"parallel={layout}"]) == 0
    assert_continued("sharded")


def test_a_sweep_skips_its_finished_job_and_continues_the_other():
    assert main(["-m", "-cn", "tiny", "run.name=sweep", "trainer.max_steps=4,8"]) == 0
    assert statuses("outputs/sweep") == {"max_steps=4": "finished", "max_steps=8": "finished"}
    assert launches(Run("outputs/sweep/max_steps=4")) == 1
    assert_continued("sweep/max_steps=8")


def test_a_search_finds_its_trials_again():
    pytest.importorskip("optuna")
    assert main(["-m", "-cn", "search", "run.name=search"]) == 0
    assert list(jobs_in("outputs/search")) == ["lr=0.003538", "lr=0.00519"]
    for name in jobs_in("outputs/search"):
        assert_continued(f"search/{name}")


def test_a_bundle_skips_a_stage_continues_one_and_starts_one():
    assert main(["bundle", "bundle.yaml"]) == 0
    assert statuses("outputs/bundle") == dict.fromkeys(["finetune", "pretrain", "thaw"], "finished")
    assert launches(Run("outputs/bundle/pretrain")) == 1
    assert not Path("outputs/bundle/.superseded").exists()
    assert_continued("bundle/finetune")
    assert_as_released(Run("outputs/bundle/thaw"), Run("whole/bundle/thaw"))


def test_a_packed_export_gives_the_released_loss_and_text(command):
    loss, text = (Run("whole").read(f"packed-{name}.json") for name in ("eval", "generate"))
    found = command("eval", "packed.safetensors", "--data=text.txt", "--device=cpu")
    for key in ("step", "targets", "val/loss"):
        assert found[key] == pytest.approx(loss[key], rel=1e-5)
    greedy = ("--prompt=the ", "--tokens=16", "--temperature=0", "--device=cpu")
    assert command("generate", "packed.safetensors", *greedy)["text"] == text["text"]


def assert_all_compared(command, count):
    runs = {run["name"]: run for run in command("compare", "outputs")["runs"]}
    assert len(runs) == count
    for name, run in runs.items():
        summary = json.loads(Path("outputs", name, "summary.json").read_text())
        assert (run["status"], run["problem"]) == (summary["status"], None)
        assert run["final_loss"] == summary["last"]["val/loss"]


def test_all_of_them_are_compared(command):
    assert_all_compared(command, 8)
