"""Real offline W&B runs, read back with W&B's own viewer."""

import base64
import hashlib
import json
import subprocess
import sys

import pytest
import yaml

from dragon_exp import RunError
from dragon_exp.cli import main
from dragon_exp.config.compose import SWEEPS
from tests.own_code import fault
from tests.support import Run, assert_identical

WANDB = ["logger=wandb", "callbacks=default", "callbacks.samples.tokens=5"]


def leet(*words):
    command = [sys.executable, "-m", "wandb", "leet", *map(str, words)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def records(segment, kind):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", segment]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    return [record[kind] for record in map(json.loads, lines) if record["type"] == kind]


def histories(run):
    segments = sorted((run.path / "wandb").glob("offline-run-*"))
    return [leet("history", "--keys", "*", "--limit", 1000, each) for each in segments]


def assert_copy(run, found):
    rows = [{k: v for k, v in row.items() if k[0] != "_"} for each in found for row in each["rows"]]
    assert [
        {key: row[key] for key in ours} for row, ours in zip(rows, run.rows, strict=True)
    ] == run.rows
    assert {each["run_id"] for each in found} == {run.read("spec.json")["id"]}


def test_one_run_on_two_ranks_has_the_rows_config_tags_and_sample(lab, monkeypatch, capfd):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("HOME", "NETRC"):  # so that nobody is logged in
        monkeypatch.setenv(name, str(lab.folder))
    names = ["logger.project=p", "logger.group=g", "logger.entity=e", "run.tags=[a,b]"]
    run = lab.train(*WANDB, "parallel=fsdp", *names)
    [history] = histories(run)
    assert_copy(run, [history])
    assert (history["exit_code"], history["axes"]["train/loss"]) == (0, "step")
    [segment] = (run.path / "wandb").glob("offline-run-*")
    about = leet("summary", segment)
    assert (about["project"], about["entity"], about["tags"]) == ("p", "e", ["a", "b"])
    assert about["config"]["optimizer"]["lr"] == 0.01
    assert len(list(segment.glob("files/media/html/sample*"))) == 1
    assert f"wandb sync {segment}" in (run.path / "train.log").read_text()


def test_the_curve_is_unbroken_through_a_signal_a_failure_and_a_kill(lab):
    lab.train(*WANDB, *fault("SIGTERM", 4, validating=True))
    with pytest.raises(RunError):
        lab.train(*WANDB, *fault("raise", 7))
    with pytest.raises(RunError):
        lab.train(*WANDB, "parallel=ddp", "parallel.devices=1", *fault("SIGKILL", 11))
    run = lab.train(*WANDB)
    found = histories(run)
    assert [each["exit_code"] for each in found] == [0, 1, 0]
    assert [row["step"] for each in found for row in each["rows"]] == list(range(13))
    logged = {row["step"]: row["train/loss"] for each in found for row in each["rows"][1:]}
    assert logged.items() <= run.series("train/loss").items()


def test_wandb_hears_of_another_ranks_failure(lab):
    with pytest.raises(RunError, match="Rank 1"):
        lab.train(*WANDB, "parallel=ddp", *fault("raise", 3, rank=1))
    assert [each["exit_code"] for each in histories(Run(lab.folder / "run"))] == [1]


def test_a_wandb_failure_does_not_stop_training(lab, shared_lab, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_CONSOLE", "no such choice")
    assert_identical(lab.train(*WANDB), shared_lab.reference())
    assert "W&B failed" in capsys.readouterr().err


def test_the_best_validation_is_in_the_summary_and_its_checkpoint_an_artifact(lab, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(lab.folder / "staging"))
    # The head thaws at a rate that undoes the gains so far.
    climb = ["groups.lm_head.freeze_until=8", "groups.lm_head.lr_scale=10000"]
    run = lab.train("logger=wandb", "logger.log_model=true", *climb)
    losses = run.series("val/loss")
    step = min(losses, key=losses.get)
    assert step == 8
    [segment] = (run.path / "wandb").glob("offline-run-*")
    summary = leet("summary", segment)["summary"]
    assert (summary["best/step"], summary["best/val/loss"]) == (step, losses[step])
    [artifact] = records(segment, "artifact")
    assert artifact["type"] == "model" and "best" in artifact["aliases"]
    logged = {each["path"]: each["digest"] for each in artifact["manifest"]["contents"]}
    files = (run.path / "checkpoints" / f"step-{step:08d}").iterdir()
    digests = {file.name: hashlib.md5(file.read_bytes()).digest() for file in files}
    assert logged == {name: base64.b64encode(each).decode() for name, each in digests.items()}


def test_a_job_joins_the_run_of_wandb_agent(lab, monkeypatch):
    """The agent needs a server, so its own functions make what it would hand to a job."""
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
    from wandb.sdk.lib.config_util import save_config_file_from_dict

    described = yaml.safe_load((SWEEPS / "wandb_agent.yaml").read_text())
    assert described["command"][2:] == ["-m", "${program}", "${args_no_hyphens}"]
    values = zip(described["parameters"], ["muon", 0.00312345678901, 0.1], strict=True)
    chosen = {key: {"value": value} for key, value in values}
    save_config_file_from_dict(str(file := lab.folder / "chosen.yaml"), chosen)
    env = {"SWEEP_ID": "s1", "RUN_ID": "r1", "PROJECT": "theirs", "SWEEP_PARAM_PATH": str(file)}
    for name, value in env.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    arguments = create_sweep_command_args({"args": chosen})["args_no_hyphens"]
    assert main(lab.overrides("logger=wandb", *arguments, name="null")) == 0

    [segment] = lab.folder.glob("wandb-s1/r1/wandb/offline-run-*")
    record, about = records(segment, "run")[0], leet("summary", segment)
    assert (record["sweep_id"], record["run_id"], record["project"]) == ("s1", "r1", "theirs")
    assert record["display_name"] == "optimizer=muon,lr=0.003123,weight_decay=0.1"
    config = record["config"]["update"]
    assert config["optimizer"] == config["optimizer.name"] == "muon"
    assert config["model.n_embd"] == 16 and described["metric"]["name"] in about["summary"]
    assert main(lab.overrides("logger=wandb", "logger.project=mine")) == 2
    assert main(["-m", *lab.overrides("seed=0,1")]) == 2


def test_disabled_writes_nothing(lab):
    assert not (lab.train("logger=wandb", "logger.mode=disabled").path / "wandb").exists()
