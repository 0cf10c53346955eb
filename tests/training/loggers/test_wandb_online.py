"""The real W&B client against a stand-in server."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.cli import main
from dragon_exp.config.schema import Config
from tests.own_code import fault
from tests.support import ROOT, Run, assert_same_result, wait_until
from tests.sweep.support import jobs_in
from tests.training.loggers.own_logging import at_step, own
from tests.training.loggers.wandb_server import KEY, Server, ServerRun

WANDB = ["logger=wandb", "model.n_layer=1"]
SAMPLES = ["callbacks=default", "callbacks.samples.tokens=3"]
OFFLINE = "logger.mode=offline"


@pytest.fixture
def server(lab, monkeypatch):
    """The user is logged in to it, and has no other W&B settings."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("CONFIG_DIR", "DATA_DIR", "CACHE_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(lab.folder / ".home"))
    monkeypatch.setenv("NETRC", str(lab.folder / "netrc"))
    with Server() as server:
        settings = {"BASE_URL": server.url, "API_KEY": KEY, "ERROR_REPORTING": "false"}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield server
        server.shutdown()


def assert_whole(server, run, run_id=None):
    """The server has each row of metrics.jsonl once, and in order."""
    copy = server.runs[run_id or run.read("spec.json")["id"]]
    rows = [row for row in copy.rows if "train/loss" in row or "val/loss" in row]
    assert [row["step"] for row in rows] == [row["step"] for row in run.rows]
    for theirs, ours in zip(rows, run.results, strict=True):  # a repeated step has other timings
        assert {key: theirs[key] for key in ours} == ours
    assert copy.summary["status"] == run.summary["status"]
    return copy


def follow_advice(run):
    """Run the upload command that the run printed last, and return its first word."""
    lines = (run.path / "train.log").read_text().splitlines()
    line = [line for line in lines if " sync " in line][-1]
    words = shlex.split(line.rpartition(": ")[2])
    if words[0] == "wandb":
        subprocess.run([sys.executable, "-m", *words], check=True, cwd=run.path, timeout=120)
    else:
        assert main(words[3:]) == 0
    return words[0]


def assert_no_key(run):
    files = [file for file in run.path.rglob("*") if file.is_file()]
    assert not [file for file in files if KEY.encode() in file.read_bytes()]


def test_a_sweep_on_two_ranks_leaves_four_whole_runs_in_one_group(lab, server):
    text = f"data.path={ROOT / 'LICENSE'}"
    grid = ["-m", "parallel=fsdp", "optimizer.lr=1e-3,3e-3", "seed=0,1"]
    process = lab.start(*grid, *WANDB, *SAMPLES, text, name="sweep")
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "Warning" not in output, output
    jobs, conditions = jobs_in(lab.folder / "sweep"), {}
    assert len(jobs) == len(server.runs) == 4
    for lr in (0.001, 0.003):
        for seed in (0, 1):
            run = jobs[name := f"lr={lr},seed={seed}"]
            copy = assert_whole(server, run)
            assert [row["_step"] for row in copy.rows] == list(range(13))
            assert (copy.about["groupName"], copy.about["displayName"]) == ("sweep", name)
            assert (copy.config["optimizer"]["lr"], copy.config["seed"]) == (lr, seed)
            assert (copy.config["derived"]["world_size"], copy.exit_codes) == (2, [0])
            assert copy.summary["best/val/loss"] < copy.rows[0]["val/loss"]
            assert copy.rows[-1]["sample"]["path"] in copy.files
            conditions.setdefault(copy.config["derived"]["condition"], []).append(lr)
    assert sorted(conditions.values()) == [[0.001, 0.001], [0.003, 0.003]]
    assert_same_result(run, lab.reference("model.n_layer=1", text, "optimizer.lr=3e-3", "seed=1"))


def test_a_new_run_has_its_rows_labels_and_best_checkpoint(lab, server, capfd):
    labels = ["logger.project=p", "logger.group=g", "run.tags=[a,b]", "logger.log_model=true"]
    run = lab.train(*WANDB, *labels, "trainer.log_every=5")
    copy = assert_whole(server, run)
    assert [row["_step"] for row in copy.rows] == [0, 4, 5, 8, 10, 12]
    assert [copy.about[key] for key in ("project", "groupName", "tags")] == ["p", "g", ["a", "b"]]
    assert copy.exit_codes == [0] and copy.summary["best/step"] == run.summary["best"]["step"]
    [artifact] = server.artifacts
    assert artifact["state"] == "COMMITTED" and "best" in str(artifact["aliases"])
    best = (run.path / "checkpoints" / "best").iterdir()
    assert server.artifact_files == {file.name: file.read_bytes() for file in best}
    out, err = capfd.readouterr()
    assert f"W&B: {server.url}/someone/p/runs/" in out and "Warning" not in err
    assert_no_key(run)


def test_a_stop_is_no_failure_and_the_next_launch_continues_the_curve(lab, server):
    sparse = [*WANDB, "trainer.log_every=3"]
    lab.train(*sparse, "trainer.stop_at=4")
    lab.train(*sparse, "trainer.stop_at=5")  # which logs no row
    copy = assert_whole(server, lab.train(*sparse, *fault("SIGTERM", 8, validating=True)))
    assert (copy.summary["status"], copy.summary["stop_reason"]) == ("stopped", "SIGTERM")
    with pytest.raises(RunError):
        lab.train(*sparse, *fault("raise", 11))
    assert copy.summary["status"] == "failed"
    assert_whole(server, lab.train(*sparse))
    assert len(server.runs) == 1 and copy.exit_codes == [0, 0, 0, 1, 0]


@pytest.mark.parametrize("arrived", [True, False])
def test_a_killed_run_continues_whether_or_not_its_rows_had_arrived(lab, server, arrived):
    """The checkpoint is at step 4, so the server is either ahead of it or behind."""
    server.leaves_after = None if arrived else 0

    def kill(pid):
        [copy] = server.runs.values()
        wait_until(lambda: copy.summary.get("step") == 6 if arrived else server.dropped, 20)
        family = psutil.Process(pid).children(recursive=True)
        for process in [*family, psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    more = [*WANDB, "checkpoint.every=4", own("Steps")]
    with at_step(lab, 7, kill) as pause, pytest.raises(RunError, match="SIGKILL"):
        lab.train(*more, *pause, "parallel=ddp", "parallel.devices=1")
    [copy] = server.runs.values()
    assert copy.summary.get("step") == (6 if arrived else None) and copy.exit_codes == []
    server.come_back()
    run = lab.train(*more)
    assert [row["step"] for row in copy.rows if "train/loss" in row] == list(range(1, 13))
    logged = {row["step"]: row["train/loss"] for row in copy.rows if "train/loss" in row}
    assert logged == pytest.approx(run.series("train/loss"), rel=1e-5)
    nows = [row["now"] for row in copy.rows if "now" in row]
    assert nows == list(range(1 if arrived else 5, 13))


def test_offline_and_online_launches_take_turns(lab, server):
    more = [*WANDB, *SAMPLES, own("Steps")]  # whose extra rows take W&B's own counter ahead
    first = lab.train(*more, OFFLINE, "trainer.stop_at=2")
    assert not server.runs
    copy = assert_whole(server, lab.train(*more, "trainer.stop_at=6"))
    follow_advice(first)  # too late, and it must not send those rows again
    lab.train(*more, OFFLINE, "trainer.stop_at=8")
    assert follow_advice(lab.train(*more, OFFLINE, "trainer.stop_at=10")) == "wandb"
    assert_whole(server, first)
    assert_whole(server, lab.train(*more))
    assert [row["step"] for row in copy.rows if "sample" in row] == [2, 6, 8, 10, 12]
    assert [row["now"] for row in copy.rows if "now" in row] == list(range(3, 13))


def test_an_unfinished_offline_launch_that_was_uploaded_is_not_sent_again(lab, server):
    run = lab.train(*WANDB, OFFLINE, "trainer.stop_at=3")
    follow_advice(run)
    (run.path / "wandb" / "segments.json").unlink()  # as if it had been killed
    (theirs := run.path / "wandb" / "offline-run-20200101_000000-theirs").mkdir()
    lab.train(*WANDB, OFFLINE)
    assert follow_advice(run) == "python" and theirs.is_dir()
    assert_whole(server, run)


def test_a_server_that_returns_during_a_launch_gets_every_row(lab, server):
    server.leaves_after = 0

    def come_back(_):
        wait_until(lambda: server.dropped, 20)
        server.come_back()

    with at_step(lab, 9, come_back) as pause:
        run = lab.train(*WANDB, *pause)
    assert assert_whole(server, run).exit_codes == [0]


def test_rows_that_a_server_missed_are_sent_later(lab, server, monkeypatch, capsys, command):
    with monkeypatch.context() as hurried:
        hurried.setenv("WANDB_FINISH_TIMEOUT", "2")
        server.leaves_after = 3
        with at_step(lab, 3, lambda _: wait_until(lambda: server.is_away, 20)) as pause:
            lab.train(*WANDB, *pause, "trainer.stop_at=7")
        assert "dragon_exp sync" in capsys.readouterr().err
        [copy] = server.runs.values()
        assert len(copy.rows) == 3
        hurried.setenv("WANDB_INIT_TIMEOUT", "1")
        run = lab.train(*WANDB)
        assert "W&B cannot be reached" in capsys.readouterr().err
        assert main(["sync", str(run.path)]) == 1
        server.is_away, server.leaves_after = False, 3  # it answers, and leaves again
        hurried.setenv("WANDB_INIT_TIMEOUT", "30")
        assert main(["sync", str(run.path)]) == 1
    assert_no_key(run)
    server.come_back()
    assert follow_advice(run) == "python"
    assert assert_whole(server, run).exit_codes == [0]
    lab.train("trainer.max_steps=1", name="unlogged")
    again, unlogged = command("sync", lab.folder)["runs"]
    assert again["steps"] == 0 and "skipped" in unlogged
    assert_whole(server, run)


def test_a_run_that_was_deleted_on_the_server_is_sent_again_whole(lab, server, monkeypatch, capsys):
    first = lab.train(*WANDB, "trainer.stop_at=3")
    server.delete(first.read("spec.json")["id"])
    with monkeypatch.context() as hurried:
        hurried.setenv("WANDB_INIT_TIMEOUT", "3")  # the client tries again until then
        lab.train(*WANDB, "trainer.stop_at=6")
    assert capsys.readouterr().err.count("was deleted") == 1
    run = lab.train(*WANDB)
    [new] = server.runs
    assert assert_whole(server, run, new).exit_codes == [0, 0] and not capsys.readouterr().err


@pytest.mark.slow  # the client asks every 15 s
def test_the_stop_button_saves_the_run(lab, server):
    # With a row in each step, the client's question would wait behind a queue of them.
    long = ["trainer.max_steps=100000", "trainer.max_time=90", "trainer.val_every=0"]
    with at_step(lab, 5, lambda _: setattr(server, "stops_runs", True)) as pause:
        run = lab.train(*WANDB, *pause, *long, "trainer.log_every=100")
    assert run.summary["stop_reason"] == "SIGINT"
    assert assert_whole(server, run).exit_codes == [0]


def test_logins_are_those_that_wandb_finds(lab, server, monkeypatch, capsys):
    def is_online(*more):
        name = f"run{len(list(lab.folder.iterdir()))}"
        run = lab.train(*WANDB, "trainer.max_steps=1", *more, name=name)
        return run.read("spec.json")["id"] in server.runs

    for key in ("too short", "f" * 40):
        monkeypatch.setenv("WANDB_API_KEY", key)
        assert not is_online() and "Logging offline" in capsys.readouterr().err
    monkeypatch.delenv("WANDB_API_KEY")
    assert not is_online("logger.mode=online") and "not logged in" in capsys.readouterr().err
    assert main(["sync", str(lab.folder)]) == 2
    # W&B writes the port into this file, and other readers of it look for the host alone.
    entry = f"machine 127.0.0.1:{server.server_port}\n  login user\n  password {KEY}\n"
    (lab.folder / "netrc").write_text(entry)
    assert is_online()
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert not is_online() and is_online("logger.mode=online")


def test_a_notebooks_own_run_is_left_alone(lab, server):
    import wandb

    theirs = wandb.init(id="theirs", project="p", dir=lab.folder)
    try:
        assert_whole(server, lab.train(*WANDB))
        assert wandb.run is theirs
        theirs.log({"x": 1})
    finally:
        theirs.finish()
        wandb.teardown()
    assert [row["x"] for row in server.runs["theirs"].rows] == [1]


def test_a_job_of_wandb_agent_fills_the_run_that_the_server_made(lab, server, monkeypatch):
    server.runs["r1"] = ServerRun({"config": '{"_wandb": {"value": {}}}'})
    with monkeypatch.context() as agent:
        for name, value in {"SWEEP_ID": "s1", "RUN_ID": "r1", "PROJECT": "theirs"}.items():
            agent.setenv(f"WANDB_{name}", value)
        lab.train(*WANDB, "trainer.stop_at=5")
    about = assert_whole(server, lab.train(*WANDB), "r1").about  # continued by hand
    assert (about["sweep"], about["project"], len(server.runs)) == ("s1", "theirs", 1)


def test_a_callbacks_metrics_show_at_their_steps(lab, server):
    monitor = "callbacks.lr._target_=lightning.pytorch.callbacks.LearningRateMonitor"
    more = [*WANDB, own("Steps"), "trainer.log_every=2"]
    lab.train(*more, "trainer.stop_at=6")
    copy = assert_whole(server, lab.train(*more, monitor))
    expected = {"before": range(12), "now": range(1, 13), "late": [1], "early": [1000]}
    for key, steps in expected.items():
        assert [(row["step"], row[key]) for row in copy.rows if key in row] == [
            (step, step) for step in steps
        ]
    assert [row["step"] for row in copy.rows if "lr-AdamW" in str(row)] == [7, 9, 11]


def test_a_callback_cannot_cost_the_run_its_rows(lab, server, capsys):
    copy = assert_whole(server, lab.train(*WANDB, own("Direct")))
    assert sum("direct" in row for row in copy.rows) == 24
    assert [row["step"] for row in copy.rows if "narrow" in row] == list(range(1, 13))
    assert (copy.config["mine"], copy.exit_codes) == (7, [0])
    assert capsys.readouterr().err.count("W&B failed") == 2
    lab.train(*WANDB, own("Direct"), "logger.mode=disabled", name="disabled")


def test_training_outlives_wandbs_helper_process(lab, server):
    def kill(pid):
        [helper] = [p for p in psutil.Process(pid).children() if p.name() == "wandb-core"]
        helper.send_signal(signal.SIGKILL)

    with at_step(lab, 5, kill) as pause:
        run = lab.train(*WANDB, *pause, "parallel=ddp", "parallel.devices=1")
    assert run.summary["status"] == "finished"
    follow_advice(run)
    assert_whole(server, run)


def test_sync_sends_a_released_run_and_shortens_a_long_group(lab, server):
    run = Run(shutil.copytree(ROOT / "tests/stored/0.1/run", lab.folder / "old", symlinks=True))
    config = (run.path / "config.yaml").read_text()
    logger = f"logger:\n  name: wandb\n  group: {'g' * 200}"
    (run.path / "config.yaml").write_text(config.replace("logger:\n  name: none", logger))
    assert main(["sync", str(run.path)]) == 0
    assert assert_whole(server, run).about["groupName"] == "g" * 128
    (run.path / "wandb" / "address.json").write_text("[1")
    assert main(["sync", str(run.path)]) == main(["sync", str(lab.folder / "none")]) == 2


@pytest.mark.parametrize(
    "given",
    [
        f"run.tags=[a,{'x' * 70}]",
        "run.tags=['']",
        "logger.project=team/project",
        f"logger.project={'p' * 129}",
        f"logger.group={'g' * 129}",
        "WANDB_PROJECT=a:b",
        "WANDB_TAGS=a,,b",
    ],
    ids=lambda given: given[:20],
)
def test_names_that_wandb_rejects_are_refused_before_launch(lab, monkeypatch, given):
    key, _, value = given.partition("=")
    more = [] if key.isupper() else [given]
    if key.isupper():
        monkeypatch.setenv(key, value)
    with pytest.raises(UsageError, match=key):
        lab.train(*WANDB, *more)
    assert not (lab.folder / "run").exists()
    dragon_exp.compose(lab.overrides(*WANDB, *more, "logger.mode=disabled"))


NEAR_LIMITS = st.builds(
    lambda size, end: "é" * size + end,
    st.sampled_from([0, 1, 63, 64, 127, 128]),
    st.text("a /\\#?%:.,", max_size=1),
)


@given(NEAR_LIMITS, st.booleans())
def test_the_names_that_we_refuse_are_those_that_the_client_does(name, is_tag):
    import wandb

    def accepts(call):
        try:
            call()
        except (UsageError, wandb.Error, ValueError):
            return False
        return True

    config = Config()
    config.run.tags, config.logger.project = ([name], None) if is_tag else ([], name)
    settings = {"run_tags": config.run.tags, "project": config.logger.project}
    ours = accepts(lambda: config.logger.check(config))
    assert ours == accepts(lambda: wandb.Settings(**settings))
