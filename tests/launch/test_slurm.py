"""SLURM's variables, shells and exit codes, as its source and manual give them."""

import os
import pty
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.config.sections import RunConfig
from dragon_exp.launch.cluster import find_launcher
from dragon_exp.runs.folder import RunFolder
from tests.support import PYTHONPATH, ROOT, Run, assert_identical, wait_until

SHORT = ["trainer.max_steps=2", "data.val_max_tokens=16"]
TASK = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = TASK | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_JOB_ID": "77"})
    return os.environ


def test_each_command_of_a_job_has_a_folder_and_finds_it_after_a_requeue(lab, shared_lab, environ):
    def train(*more):
        return lab.train(*more, name="null")

    assert train(*SHORT).path.name == "slurm-77"
    with pytest.raises(UsageError):
        train("data.path=missing.txt")
    assert train("trainer.stop_at=5").path.name == "slurm-77-2"
    assert train(*SHORT).path.name == "slurm-77-3"
    finished = (lab.folder / "slurm-77" / "metrics.jsonl").read_bytes()

    environ["SLURM_RESTART_COUNT"] = "1"
    assert train(*SHORT, "seed=9").path.name == "slurm-77-4"
    assert_identical(train(), shared_lab.reference())
    assert "Continuing from step 5" in (lab.folder / "slurm-77-2" / "train.log").read_text()
    assert [train(*SHORT).path.name for _ in range(2)] == ["slurm-77", "slurm-77-3"]
    assert (lab.folder / "slurm-77" / "metrics.jsonl").read_bytes() == finished
    assert train(*SHORT, "seed=9", "run.mode=resume").path.name == "slurm-77-4"
    assert len(list(lab.folder.glob("slurm-*"))) == 4


def test_a_requeued_job_continues_a_folder_without_a_claim(lab, environ):
    lab.train(*SHORT, "trainer.stop_at=1", name="slurm-77")
    environ["SLURM_RESTART_COUNT"] = "1"
    assert (
        "Continuing from step 1" in (lab.train(*SHORT, name="null").path / "train.log").read_text()
    )


def test_init_from_inherits_from_its_source_and_not_from_the_jobs_first_run(lab, environ):
    source = lab.train(*SHORT, "model.n_layer=2", name="source")
    lab.train(*SHORT, name="null")
    config = dragon_exp.compose([f"run.root={lab.folder}", f"run.init_from={source.path}"])
    assert config.model.n_layer == 2


def test_a_sweep_and_a_run_of_one_job_do_not_meet(lab, environ):
    lab.train(*SHORT, name="null")
    for attempt in "01":
        environ["SLURM_RESTART_COUNT"] = attempt
        assert main(["-m", *lab.overrides(*SHORT, name="null")]) == 0
    assert sorted(path.name for path in lab.folder.glob("slurm-*")) == ["slurm-77", "slurm-77-2"]
    assert Run(lab.folder / "slurm-77-2").read("sweep.json")


def test_commands_side_by_side_get_folders_of_their_own(tmp_path, environ):
    def claim(seed):
        with RunFolder.claimed(RunConfig(root=str(tmp_path)), {"seed": seed}) as folder:
            return folder.path

    seeds = [*range(8), *range(8)]
    with ThreadPoolExecutor(8) as pool:
        first = list(pool.map(claim, seeds))
        environ["TORCHELASTIC_RESTART_COUNT"] = "1"
        again = list(pool.map(claim, reversed(seeds)))
    assert len(set(first)) == 16
    assert set(zip(seeds, first, strict=True)) == set(zip(reversed(seeds), again, strict=True))


def test_a_root_that_cannot_be_written_is_refused(lab, environ):
    with pytest.raises(UsageError, match="Cannot write"):
        lab.train(f"run.root={lab.text}", name="null")


@pytest.mark.parametrize(
    ("variables", "is_launch"),
    [
        (STEP, True),
        (STEP | {"ENVIRONMENT": "BATCH"}, True),
        (TASK | {"MASTER_ADDR": "127.0.0.1"}, True),
        (TASK | {"MASTER_ADDR": "127.0.0.1", "ENVIRONMENT": "BATCH"}, False),
        (TASK | {"SLURM_STEP_ID": "4294967290", "MASTER_ADDR": "127.0.0.1"}, False),
        (TASK | {"SLURM_STEP_ID": "-6"}, False),
        (STEP | {"SLURM_PTY_PORT": "1"}, False),
        (STEP | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "1"}, True),
    ],
)
def test_only_the_tasks_of_a_step_are_ranks(environ, variables, is_launch):
    environ |= variables
    assert (find_launcher() is not None) == is_launch


@pytest.mark.parametrize(
    ("shell", "has_terminal", "is_launch"),
    [("-ic", True, False), ("-c", True, True), ("-c", False, True)],
    ids=["srun --pty bash", "srun --pty script", "srun script, typed in such a shell"],
)
def test_a_command_typed_in_sruns_shell_is_one_process(tmp_path, shell, has_terminal, is_launch):
    code = "from dragon_exp.launch.cluster import find_launcher as f; print(bool(f()))"
    script = f"export SLURM_TASK_PID=$$; {shlex.join([sys.executable, '-c', code])} > found; true"
    ours, theirs = pty.openpty()
    subprocess.run(
        ["bash", "--norc", shell, script],
        cwd=tmp_path,
        env=os.environ | STEP | {"SLURM_PTY_PORT": "1", "PYTHONPATH": PYTHONPATH},
        preexec_fn=(lambda: os.login_tty(theirs)) if has_terminal else os.setsid,
        check=True,
    )
    os.close(ours), os.close(theirs)
    assert (tmp_path / "found").read_text() == f"{is_launch}\n"


def test_steps_side_by_side_meet_on_ports_of_their_own(environ):
    ports = set()
    for step in range(100):
        environ |= STEP | {"SLURM_STEP_ID": str(step), "SLURM_STEP_NODELIST": "127.0.0.1"}
        find_launcher().set_master_address()
        ports.add(environ.pop("MASTER_PORT"))
    assert len(ports) == 100


def test_nodes_with_unequal_tasks_are_refused(lab, environ):
    environ |= STEP | {"SLURM_STEP_NUM_TASKS": "5", "SLURM_STEP_NUM_NODES": "2"}
    with pytest.raises(UsageError, match="--ntasks-per-node"):
        lab.train("parallel=ddp", "parallel.num_nodes=2")


USR1, TERM, KILL = (128 + number for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGKILL))


@pytest.mark.parametrize(
    ("is_warned", "status", "requeues"),
    [
        *((True, status, status > 128) for status in (USR1, TERM, KILL, 0, 1)),
        *((False, status, status == USR1) for status in (USR1, TERM, KILL, 0, 1)),
    ],
)
def test_the_example_requeues_a_run_that_ran_out_of_time(tmp_path, is_warned, status, requeues):
    """srun returns the highest signal that killed a task, if any, and else the highest code."""
    wait = "touch started; while :; do sleep 0.01; done" if is_warned else f"exit {status}"
    programs = {
        "srun": f"trap 'sleep 0.05; exit {status}' USR1; sleep 0.1; {wait}",
        "scontrol": 'echo "$@" > asked',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = ROOT / "examples" / "slurm.sbatch"
    assert "#SBATCH --signal=B:USR1@" in script.read_text()
    env = os.environ | TASK | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = subprocess.Popen(["bash", script], cwd=tmp_path, env=env)
    if is_warned:
        wait_until((tmp_path / "started").exists)
        job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == status
    asked = [path.read_text() for path in tmp_path.glob("asked")]
    assert asked == ["requeue 77\n"] * requeues
