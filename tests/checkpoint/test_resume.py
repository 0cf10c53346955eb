"""Stopping and continuing never changes a run."""

import json
import shutil

import pytest

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.runs.folder import RunFolder
from tests.own_code import fault
from tests.support import FREEZING, Run, assert_identical, assert_same_result

SHARDED, ASYNC = "checkpoint.format=sharded", "checkpoint.async_write=true"


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_run_stopped_at_every_step_is_bit_exact(lab, optimizer):
    """So it stops before, at and after each thaw, validation and end of an epoch."""
    short = lab.folder / "short.jsonl"
    short.write_text("".join(lab.pairs.read_text().splitlines(keepends=True)[:22]))
    experiment = [f"optimizer={optimizer}", f"data.path={short}", *FREEZING]
    whole = lab.train(*experiment, name="whole")
    assert 16 < whole.read("spec.json")["data"]["windows_per_epoch"] < 48
    for step in range(1, 12):
        summary = lab.train(*experiment, f"trainer.stop_at={step}").summary
        assert (summary["status"], summary["step"]) == ("stopped", step)
    assert_identical(lab.train(*experiment), whole)


@pytest.mark.parametrize(
    "layout",
    [
        ["parallel=ddp", "optimizer=muon", *FREEZING],
        ["parallel=fsdp", "model=gpt_tiny", SHARDED, *FREEZING],
        ["parallel=deepspeed_zero", "parallel.zero_stage=3", SHARDED, ASYNC, "freeze=embeddings"],
        ["parallel=interleaved", "model=gpt_tiny", SHARDED, ASYNC, *FREEZING],
        pytest.param(
            ["parallel=hybrid", "optimizer=muon", SHARDED, *FREEZING], marks=pytest.mark.slow
        ),
    ],
    ids=lambda layout: layout[0],
)
def test_a_resume_on_the_same_layout_is_bit_exact(lab, layout):
    whole = lab.train(*layout, name="whole")
    for step in (3, 4, 5) if "parallel=fsdp" in layout or "parallel=ddp" in layout else (3,):
        lab.train(*layout, f"trainer.stop_at={step}")
    assert_identical(lab.train(*layout), whole)


@pytest.mark.parametrize("storage", [[], [SHARDED, ASYNC]], ids=["full", "sharded"])
def test_a_run_moves_through_the_layouts(lab, shared_lab, storage, capsys):
    layouts = ["single", "fsdp", "deepspeed_pipeline", "tensor", "deepspeed_zero", "ddp"]
    for index, layout in enumerate(layouts, start=1):
        run = lab.train(f"parallel={layout}", f"trainer.stop_at={2 * index}", *storage)
        assert run.read("spec.json")["layout"]["name"] == layout
        if run.summary["step"] % 4 == 0:  # one process opens it as it is
            capsys.readouterr()
            assert main(["eval", str(run.path), "--json", "--device", "cpu"]) == 0
            loss = json.loads(capsys.readouterr().out)["val/loss"]
            assert loss == pytest.approx(run.summary["last"]["val/loss"], rel=1e-5)
    assert_same_result(run, shared_lab.reference())
    assert (run.path / "checkpoints" / "last" / ".metadata").exists() == bool(storage)


def test_a_crash_repeats_no_row(lab, shared_lab):
    with pytest.raises(dragon_exp.RunError, match="planted"):
        lab.train(*fault("raise", 8))
    with (lab.folder / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "train/lo')
    run = lab.train()
    assert_identical(run, shared_lab.reference())
    assert run.summary["error"] is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("optimizer.lr=0.5", r"optimizer.lr: 0.01 -> 0.5"),
        ("seed=1", "seed: 0 -> 1"),
        ("optimizer=muon", "optimizer.name"),
        ("trainer.precision=bf16", "trainer.precision"),
        ("trainer.max_steps=8", "trainer.max_steps"),
        ("groups.embed.freeze_until=9", "groups.embed.freeze_until"),
        ("data.path={text}", "other data"),
        ("run.mode=fresh", "holds a run"),
    ],
)
def test_another_experiment_cannot_continue_a_run(lab, change, named):
    run = lab.train("trainer.stop_at=2")
    before = {file: file.read_bytes() for file in run.path.glob("[!.]*.*")}
    with pytest.raises(UsageError, match=named):
        lab.train(change.format(text=lab.text))
    assert before == {file: file.read_bytes() for file in run.path.glob("[!.]*.*")}


def test_the_data_and_the_run_may_move(lab, shared_lab):
    lab.train("trainer.stop_at=5").path.rename(lab.folder / "moved")
    copy = shutil.copy(lab.pairs, lab.folder / "copy.jsonl")
    run = lab.train(f"data.path={copy}", "run.mode=resume", name="moved")
    assert_identical(run, shared_lab.reference())
    with pytest.raises(UsageError, match="has no checkpoint"):
        lab.train("run.mode=resume")


def test_max_steps_may_be_raised_and_the_schedule_stays(lab, capsys):
    lab.train("trainer.max_steps=8")
    lab.train("trainer.max_steps=8")
    assert "has finished already" in capsys.readouterr().out
    run = lab.train()
    assert "schedule.total_steps stays 8" in capsys.readouterr().out
    assert_identical(run, lab.train("schedule.total_steps=8", name="whole"))


def test_the_stored_config_repeats_the_run(lab):
    run = lab.train("data.separator='\\${x} 1e3'", "groups.embed.schedule=noam", "run.tags=[1e3]")
    assert RunFolder(run.path).config().data.separator == "${x} 1e3"
    assert main(["--config-path", str(run.path), "run.name=again", "parallel=ddp"]) == 0
    assert_same_result(Run(lab.folder / "again"), run)
    assert (lab.folder / "latest").resolve() == lab.folder / "again"


def test_the_last_and_the_best_checkpoints_are_kept(lab):
    worsening = ["groups.lm_head.lr_scale=300", "groups.lm_head.freeze_until=6"]
    run = lab.train(*worsening, "trainer.val_every=2", "checkpoint.every=1")
    assert run.summary["best"]["step"] == 6
    assert run.checkpoints == ["step-00000006", "step-00000011", "step-00000012"]
    assert dragon_exp.load(run.path / "checkpoints" / "best").step == 6
    assert dragon_exp.load(run.path).step == 12
    only = lab.train("checkpoint.keep_best=0", "checkpoint.every_minutes=1e-9", name="by time")
    assert only.checkpoints == ["step-00000011", "step-00000012"]


def test_init_from_takes_the_sources_model(lab, capsys):
    source = lab.train("model.decay=alibi", "model.n_layer=3", name="source")
    base = [each for each in lab.overrides() if not each.startswith("model.")]
    overrides = [*base, f"run.init_from={lab.folder / 'latest'}", "model.dropout=0"]
    run = Run(dragon_exp.train(dragon_exp.compose([*overrides, "trainer.stop_at=2"])).dir)
    assert "model.dropout: 0.1 -> 0.0" in capsys.readouterr().out
    assert run.series("val/loss")[0] == source.series("val/loss")[12]
    shutil.rmtree(source.path)
    assert dragon_exp.train(dragon_exp.compose(overrides)).status == "finished"


def test_a_folder_of_other_files_is_left_alone(lab):
    (lab.folder / "run").mkdir()
    (lab.folder / "run" / "config.yaml").write_text("mine")
    with pytest.raises(UsageError, match="not from a run"):
        lab.train()
    assert [file.read_text() for file in (lab.folder / "run").iterdir()] == ["mine"]


def test_whoever_may_read_a_runs_config_may_read_its_weights(shared_lab, tmp_path):
    path, export = shared_lab.reference().path, tmp_path / "model.safetensors"
    assert main(["export", str(path), "--out", str(export)]) == 0
    files = [export, path / "config.yaml", *(path / "checkpoints" / "last").iterdir()]
    assert len({file.stat().st_mode for file in files}) == 1
