"""Real offline W&B runs, read back with W&B's own viewer."""

import json
import socket
import subprocess
import sys

import pytest

from dragon_exp import RunError
from dragon_exp.callbacks import wandb_logger
from tests.own_code import fault
from tests.support import Run, assert_identical

WANDB = ["logger=wandb", "callbacks=default", "callbacks.samples.tokens=5"]


def leet(*words):
    command = [sys.executable, "-m", "wandb", "leet", *map(str, words)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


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
    assert [each["exit_code"] for each in found] == [143, 1, 0]
    assert [row["step"] for each in found for row in each["rows"]] == list(range(13))
    logged = {row["step"]: row["train/loss"] for each in found for row in each["rows"][1:]}
    assert logged.items() <= run.series("train/loss").items()


def test_wandb_hears_of_another_ranks_failure(lab):
    with pytest.raises(RunError, match="Rank 1"):
        lab.train(*WANDB, "parallel=ddp", *fault("raise", 3, rank=1))
    assert [each["exit_code"] for each in histories(Run(lab.folder / "run"))] == [1]


def test_a_wandb_failure_does_not_stop_training(lab, shared_lab, capsys):
    assert_identical(lab.train(*WANDB, "logger.project=not/allowed"), shared_lab.reference())
    assert "W&B failed" in capsys.readouterr().err


def test_disabled_writes_nothing(lab):
    assert not (lab.train("logger=wandb", "logger.mode=disabled").path / "wandb").exists()


def test_a_server_that_does_not_answer_leaves_an_offline_run_without_the_key(
    lab, monkeypatch, capsys
):
    key = "0123456789abcdef" * 2 + "01234567"
    monkeypatch.setattr(wandb_logger, "_PATIENCE_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
    for name, value in {"MODE": "online", "API_KEY": key, "BASE_URL": address}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = lab.train("logger=wandb")
    assert "W&B cannot be reached" in capsys.readouterr().err
    assert_copy(run, histories(run))
    files = [file for file in run.path.rglob("*") if file.is_file()]
    assert not any(key.encode() in file.read_bytes() for file in files)
