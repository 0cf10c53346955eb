"""Multirun, with real processes."""

import os
import re
import shlex
import shutil
import signal
import threading
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import yaml

from dragon_exp.cli import main
from dragon_exp.config.compose import CONF, SWEEPS
from dragon_exp.config.sections import RunConfig
from dragon_exp.runs.folder import RunFolder
from dragon_exp.sweep.local import share_gpus
from tests.own_code import fault
from tests.support import Run, assert_identical, assert_same_result, wait_until
from tests.sweep.support import jobs_in, launches, next_commands, statuses, sweep
from tests.training.loggers.test_wandb import assert_copy, histories, leet, records

pytest_plugins = ["tests.installed"]

SHORT = ["trainer.max_steps=2", "model.n_layer=2"]


def in_session(leader):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def test_two_by_two_on_two_ranks(lab, shared_lab):
    grid = ["-m", "optimizer.lr=1e-2,3e-3", "seed=0,1", "parallel=fsdp", "logger=wandb"]
    process = lab.start(*grid, name="sweep", start_new_session=True)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    wait_until(lambda: not in_session(process.pid), seconds=5)
    jobs = jobs_in(lab.folder / "sweep")
    assert len(jobs) == len(list(lab.folder.glob("sweep/*/wandb/offline-run-*"))) == 4
    conditions = {}
    for lr in (0.01, 0.003):
        for seed in (0, 1):
            run = jobs[f"lr={lr},seed={seed}"]
            assert len(run.summary["rank_bytes"]) == 2
            assert_same_result(run, shared_lab.reference(f"optimizer.lr={lr}", f"seed={seed}"))
            [segment] = run.path.glob("wandb/offline-run-*")
            derived = leet("summary", segment)["config"]["derived"]
            conditions.setdefault(derived["condition"], []).append(lr)
    assert_copy(run, histories(run))  # the last job, which would show what the others left behind
    record = records(segment, "run")[0]
    assert (record["run_group"], record["display_name"]) == ("sweep", run.path.name)
    assert sorted(conditions.values()) == [[0.003, 0.003], [0.01, 0.01]]
    ranked = re.findall(r"^(lr=\S+) +finished", output, re.MULTILINE)
    assert ranked == sorted(jobs, key=lambda name: jobs[name].summary["best"]["val/loss"])


def test_swept_layouts_are_real(lab, shared_lab):
    assert sweep(lab, "parallel=ddp", "parallel.devices=1,2") == 0
    assert sweep(lab, "parallel=deepspeed_pipeline,deepspeed_zero") == 0
    found = {}
    for name, run in jobs_in(lab.folder / "sweep").items():
        layout = run.read("spec.json")["layout"]
        found[name] = (layout["name"], layout["stages"], len(run.summary["rank_bytes"]))
        assert_same_result(run, shared_lab.reference())
    assert found == {
        "devices=1": ("ddp", 1, 1),
        "devices=2": ("ddp", 1, 2),
        "parallel=deepspeed_pipeline": ("deepspeed_pipeline", 2, 2),
        "parallel=deepspeed_zero": ("deepspeed_zero", 1, 2),
    }


def test_failing_and_killed_jobs_are_reported_and_continue_in_a_rerun(lab, shared_lab, capsys):
    assert sweep(lab, *fault("raise,SIGKILL,mark", 7)) == 1
    folder, output = lab.folder / "sweep", capsys.readouterr()
    failed = {"what=raise": "failed", "what=SIGKILL": "failed"}
    assert statuses(folder) == {**failed, "what=mark": "finished"}
    assert "what=raise failed: ZeroDivisionError: planted" in output.err
    assert re.search("what=SIGKILL failed: .* killed by SIGKILL", output.err)

    # When a fault strikes is no result key, so these are the same jobs.
    assert sweep(lab, *fault("mark,SIGKILL,raise", 99)) == 0
    jobs = jobs_in(folder)
    assert [launches(jobs[name]) for name in (*failed, "what=mark")] == [2, 2, 1]
    assert capsys.readouterr().out.count("Continuing from step 4") == 2
    for run in jobs.values():
        assert_identical(run, shared_lab.reference())


def test_a_job_is_known_by_its_config(lab):
    def after(*overrides):
        assert sweep(lab, *SHORT, *overrides) == 0
        return {name: launches(run) for name, run in jobs_in(lab.folder / "sweep").items()}

    assert after("optimizer.lr=1e-2,0.010", "trainer.stop_at=1") == {"lr=0.01": 1}
    known = {"lr=0.01": 2, "lr=0.01,seed=1": 1}
    assert after("seed=1,0", "optimizer.lr=0.01,1e-2", "trainer.log_every=2") == known
    known["seed=2"] = 1
    assert after("seed=range(3)") == known
    assert after("seed=2,2", "model.dropout=0") == {**known, "seed=2,v2": 1}


def test_changed_data_is_not_taken_for_a_finished_job(lab, capsys):
    text = shutil.copy(lab.text, lab.folder)
    assert sweep(lab, *SHORT, f"data.path={text}") == 0
    (lab.folder / "text.txt").write_text("other words " * 100)
    assert sweep(lab, *SHORT, f"data.path={text}") == 2
    assert "other data" in capsys.readouterr().err


def test_every_job_starts_from_what_latest_was(lab):
    source = lab.train(*SHORT, name="source").path
    for _ in range(2):
        assert sweep(lab, *SHORT, f"run.init_from={lab.folder / 'latest'}", "seed=1,2") == 0
    jobs = jobs_in(lab.folder / "sweep").values()
    assert [RunFolder(run.path).config().run.init_from for run in jobs] == [str(source)] * 2


def test_a_signal_saves_the_jobs_side_by_side_and_starts_no_more(lab, capsys):
    folder = lab.folder / "sweep"

    def interrupt():  # both have trained, and neither can have ended
        wait_until(lambda: len(list(folder.glob("*/marked"))) == 2)
        os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=interrupt, daemon=True).start()
    endless = ["trainer.max_steps=100000", *fault("mark", 3)]
    assert sweep(lab, *endless, "seed=0,1,2", flags=["--jobs", "2"]) == 128 + signal.SIGUSR1
    assert statuses(folder) == {"seed=0": "stopped", "seed=1": "stopped"}
    for run in jobs_in(folder).values():
        assert run.read("checkpoints/last/checkpoint.json")["step"] == run.summary["step"] >= 3
    assert re.search(r"seed=2 +waiting", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("jobs", "shares"), [(4, "4 5 6 7"), (2, "45 67"), (3, "4 5 6"), (6, "4 5 6 7 4 5")]
)
def test_gpus_are_shared_out(jobs, shares):
    assert ["".join(share) for share in share_gpus("4567", jobs)] == shares.split()


def test_paths_work_as_typed_and_as_printed(lab, capsys, monkeypatch):
    odd = lab.folder / "a b,c=d"
    odd.mkdir()
    monkeypatch.chdir(lab.folder)
    texts = [shutil.copy(lab.text, odd / name) for name in ("é (1).txt", "x,y.txt")]
    where = [f"run.root={odd}", f"data.cache_dir={odd}/cache", *SHORT]
    assert sweep(lab, *where, f"data.path={texts[0]},{texts[1]}", "trainer.stop_at=1") == 0
    assert statuses(odd / "sweep") == {"path=x,y.txt": "stopped", "path=é_1_.txt": "stopped"}
    assert main(next_commands(capsys.readouterr().out)[0]) == 0
    output = capsys.readouterr().out
    assert list(statuses(odd / "sweep").values()) == ["finished"] * 2
    commands = next_commands(output)
    assert [(command[0], main(command)) for command in commands] == [("compare", 0), ("eval", 0)]

    runs = re.findall("^Run +(.*)", output, re.MULTILINE)
    assert sweep(lab, *where, f"run.init_from={','.join(runs)}", f"run.dir={odd}/tuned") == 0
    tuned = jobs_in(odd / "tuned").values()
    assert {RunFolder(run.path).config().run.init_from for run in tuned} == set(runs)
    assert main(["--config-path", runs[0], f"run.dir={odd}/again"]) == 0
    assert_identical(Run(odd / "again"), Run(runs[0]))


def test_runs_of_one_second_have_their_own_folders(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "20260101-000000")
    assert len({RunFolder.of(RunConfig()).path for _ in range(8)}) == 8


@pytest.mark.parametrize(
    ("name", "count"),
    [("lr_grid", 8), ("dragon_vs_gpt", 6), ("neuron_scaling", 5), ("freezing", 4)],
)
def test_a_ready_grid_runs_as_its_header_says(lab, name, count):
    text = (SWEEPS / f"{name}.yaml").read_text()
    flags = shlex.split(re.search("python -m dragon_exp (.*)", text)[1])
    swept = yaml.safe_load(text)["hydra"]["sweeper"]["params"]
    small = lab.overrides("trainer.max_steps=1", "model.n_layer=1", name="sweep")
    assert main([*flags, *(each for each in small if each.split("=")[0] not in swept)]) == 0
    assert list(statuses(lab.folder / "sweep").values()) == ["finished"] * count
    assert f"{count} jobs" in text


def test_a_config_that_sets_only_a_few_keys_is_swept(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    Path("mine.yaml").write_text("trainer: {max_steps: 1}\nlogger: {name: none}\n")
    assert main(["-m", "-cn", "mine.yaml", f"data.path={lab.text}", "seed=0,1"]) == 0
    [folder] = Path("outputs").glob("*/sweep.json")
    assert statuses(folder.parent) == {"seed=0": "finished", "seed=1": "finished"}


def test_the_wheel_has_the_ready_sweeps(lab, site):
    folder = Path(site.python(lab.folder, "-m", "dragon_exp", "--sweeps-dir").strip())
    assert folder.is_relative_to(site.path)
    assert site.python(lab.folder, "-m", "dragon_exp", "--version").strip() == version("dragon-exp")
    assert {file.name for file in folder.glob("*.yaml")} == {f.name for f in SWEEPS.glob("*.yaml")}


def test_the_wheel_has_every_module_and_preset_and_nothing_else(site):
    def files(folder):
        kept = (file for file in folder.rglob("*") if file.suffix in (".py", ".yaml", ".typed"))
        return {file.relative_to(folder) for file in kept}

    expected = files(CONF.with_name("dragon_exp"))
    expected |= {folder.name / file for folder in (CONF, SWEEPS) for file in files(folder)}
    assert Path("conf/hydra/plugins/sweeper/sampler/tpe.yaml") in expected
    assert files(site.path) == {"dragon_exp" / file for file in expected}


BAD = {
    "-m optimizer.lr=1e-3,-1": "Job lr=-1: optimizer.lr must be at least 0",
    "-m optimizer=adamw,moun": r"Did you mean muon\?",
    "-m groups.a.match=embed,embedd groups.a.lr_scale=2": "match=embedd: .* matches no parameter",
    "-m data.path={text},nowhere.txt": "nowhere.txt does not exist",
    "-m parallel=ddp parallel.devices=2,3": r"devices=3: data.batch_size \(8\)",
    "-m parallel=ddp parallel.num_nodes=2": "submitit_slurm",
    "-m optimizer.lr=interval(0,1)": "hydra/sweeper=optuna",
    "-m seed=range(0)": "no values",
    "-m seed=range(a)": "Cannot read seed=range",
    "-m parallel=glob(*dp) parallel.devices=3": "parallel=ddp: data.batch_size",
    "-m hydra/sweeper=optuna": "nothing to search",
    "-m -cn optuna hydra.sweeper.direction=maximize": "must be minimize",
    "-m -cn optuna model.n_neurons=70": "must be a multiple",
    "-m -cn optuna hydra.sweeper.storage=mysql://me:word@127.0.0.1/x": "holds a password",
    "-m -cn optuna hydra.sweeper.storage=sqlite:///no/such.db": "Cannot use hydra.sweeper.storage",
    "-m -cn lr_gird": r"Did you mean lr_grid\?",
    "-m -cn slurm hydra.launcher.tasks_per_node=2": "does not fit",
    "-m -cn slurm --jobs 2": "--jobs has no effect",
    "-m hydra.sweep.dir=x": "set run.dir",
    "-m --jobs 0": "above 0",
    "-cn lr_grid": "Add -m",
    "seed=0,1": "To sweep, add -m",
    "hydra/launcher=submitit_slurm": "Add -m",
    "--jobs 2": "Add -m",
    "logger=wandb logger.log_model=true checkpoint.keep_best=0": "checkpoint.keep_best=1",
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_starts_nothing(lab, case, capsys):
    words = case.format(text=lab.text).split()
    flags = [word for word in words if "=" not in word]
    assert main([*flags, *lab.overrides(*(word for word in words if "=" in word))]) == 2
    assert re.search(BAD[case], capsys.readouterr().err)
    assert list(lab.folder.iterdir()) == []


def test_runs_and_sweeps_keep_out_of_each_others_folders(lab, capsys):
    assert sweep(lab, *SHORT) == 0
    assert main(lab.overrides(name="sweep")) == 2
    assert sweep(lab, f"run.dir={lab.folder}/sweep/job") == 2
    (lab.folder / "sweep" / "sweep.json").write_text('{"sweep_format": 2}')
    assert sweep(lab) == 2
    assert re.search("(?s)holds a sweep.*holds a run.*Upgrade", capsys.readouterr().err)


def test_a_sweep_under_torchrun_is_refused(lab, capsys, monkeypatch):
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    for key, value in env.items():
        monkeypatch.setenv(key, value)
    assert sweep(lab, "seed=0,1", "parallel=ddp") == 2
    assert "cannot run under torchrun" in capsys.readouterr().err
