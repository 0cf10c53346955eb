"""Signals, dead ranks, full disks and damaged files, with real processes."""

import os
import signal
import socket

import psutil
import pytest

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.runs.folder import RunFolder
from tests.kill_and_resume import kill_and_resume
from tests.own_code import fault
from tests.support import Run, assert_identical, assert_same_result, wait_until

SHARDED, ASYNC = "checkpoint.format=sharded", "checkpoint.async_write=true"
ENDLESS = ["trainer.max_steps=100000", *fault("mark", 3)]


@pytest.mark.parametrize(
    ("name", "layout", "rank", "validating"),
    [
        ("SIGTERM", "single", 0, False),
        ("SIGINT", "single", 0, True),
        ("SIGUSR1", "fsdp", 1, True),
        ("SIGUSR2", "deepspeed_pipeline", 1, False),
        ("SIGTERM", "tensor", 0, True),
    ],
)
def test_a_signal_to_one_rank_saves_one_step(lab, shared_lab, name, layout, rank, validating):
    step, small = 8 if validating else 6, "data.micro_batch_size=2"
    blow = fault(name, step, rank=rank, validating=validating)
    result = dragon_exp.train(dragon_exp.compose(lab.overrides(f"parallel={layout}", small, *blow)))
    assert (result.status, result.stop_reason, result.step) == ("stopped", name, step)
    assert result.exit_code == 128 + signal.Signals[name]
    assert Run(result.dir).checkpoints[-1].endswith("unvalidated") == validating
    if layout == "single":
        assert_identical(lab.train(small), shared_lab.reference(small))
    else:
        assert_same_result(lab.train(), shared_lab.reference())


def test_signals_in_the_first_and_the_last_validation(lab, shared_lab):
    for step in (0, 0, 12, 12):
        assert lab.train(*fault("SIGTERM", step, validating=True)).summary["step"] == step
    assert_identical(lab.train(), shared_lab.reference())


def test_max_time_stops_after_some_progress(lab, shared_lab):
    assert lab.train("trainer.max_time=0.001").summary["step"] == 1
    summary = lab.train("trainer.max_time=0.001", "parallel=ddp").summary
    assert (summary["status"], summary["stop_reason"], summary["step"]) == (
        "stopped",
        "max_time",
        2,
    )
    assert_same_result(lab.train("trainer.max_time=1h"), shared_lab.reference())


def test_a_lock_that_a_library_keeps_is_not_reported_as_leaked(lab):
    """tqdm keeps one, and torch.compile uses tqdm."""
    (lab.folder / "locking.py").write_text(
        "import lightning, multiprocessing\n"
        "LOCK = multiprocessing.Lock()\n"
        "class Nothing(lightning.Callback): ...\n"
    )
    process = lab.start("parallel=ddp", "+callbacks.mine._target_=locking.Nothing")
    output = process.communicate()[0]
    assert process.returncode == 0 and "leaked" not in output, output


def started(lab, *overrides, **options):
    """The command once it trains, with every process under it."""
    process = lab.start(*ENDLESS, *overrides, start_new_session=True, **options)
    wait_until(lambda: (lab.folder / "run" / "marked").exists() or process.poll() is not None)
    assert process.poll() is None, process.stdout.read()
    return process, psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_alive, processes)), seconds=20)


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGUSR1), pytest.param(os.killpg, signal.SIGTERM, marks=pytest.mark.slow)],
)
def test_a_signal_to_the_launcher_or_its_group_saves(lab, send, number):
    process, family = started(lab, "parallel=fsdp", "logger=wandb")
    with pytest.raises(UsageError, match="Another process is writing"):
        lab.train(*ENDLESS)
    send(process.pid, number)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number, output
    run = Run(lab.folder / "run")
    assert run.summary["status"] == "stopped" and "Traceback" not in output
    assert dragon_exp.load(run.path).step == run.summary["step"]
    assert_gone(family)


def test_no_process_outlives_a_killed_launcher(lab):
    process, family = started(lab, "parallel=ddp", "logger=wandb")
    assert len(family) >= 3
    process.kill()
    assert_gone(family)
    with RunFolder(lab.folder / "run").writing():  # the lock died with it
        process.communicate()


@pytest.mark.parametrize(
    ("what", "message"),
    [("raise", r"(?s)Rank 1 failed.*ZeroDivisionError: planted"), ("SIGKILL", "Rank 1 was killed")],
)
def test_a_rank_that_dies_ends_the_job_with_its_error(lab, shared_lab, what, message):
    with pytest.raises(RunError, match=message):
        lab.train("parallel=gpipe", *fault(what, 7, rank=1))
    assert "Rank 1" in Run(lab.folder / "run").summary["error"]
    assert_same_result(lab.train(), shared_lab.reference())


@pytest.mark.parametrize("storage", [[], [SHARDED, ASYNC]], ids=["full", "sharded"])
def test_a_disk_that_takes_no_more_keeps_the_earlier_checkpoints(lab, shared_lab, storage):
    with pytest.raises(RunError, match=r"Cannot write the checkpoint .* Make room"):
        lab.train("parallel=ddp", *storage, *fault("fill_disk", 7))
    assert Run(lab.folder / "run").checkpoints == ["step-00000004"]
    assert_same_result(lab.train(), shared_lab.reference())


@pytest.mark.parametrize("file", ["model.safetensors", "checkpoint.json", "__0_0.distcp"])
def test_a_truncated_checkpoint_falls_back(lab, shared_lab, file, capsys):
    run = lab.train("trainer.stop_at=7", *([SHARDED] if "distcp" in file else []))
    os.truncate(run.path / "checkpoints" / "last" / file, 100)
    assert dragon_exp.load(run.path).step == 4
    assert_identical(lab.train(), shared_lab.reference())
    assert "step-00000007 is damaged" in capsys.readouterr().err
    assert (run.path / "checkpoints" / "damaged-step-00000007").is_dir()


def test_a_run_does_not_start_over_when_every_checkpoint_is_damaged(lab):
    file = lab.train("trainer.stop_at=2").path / "checkpoints" / "last" / "optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(UsageError, match="Every checkpoint"):
        lab.train()


@pytest.mark.parametrize("trial", [2, 7])
def test_a_run_killed_at_a_random_moment_resumes(lab, trial):
    assert kill_and_resume(lab, trial)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(port, nodes=1, node=0, per_node=1):
    return [
        *("-m", "torch.distributed.run", f"--nnodes={nodes}", f"--node-rank={node}"),
        *(f"--nproc-per-node={per_node}", "--master-addr=127.0.0.1", f"--master-port={port}"),
    ]


def test_two_torchrun_nodes_give_the_one_process_result(lab, shared_lab):
    port, env = free_port(), {"GLOO_SOCKET_IFNAME": "lo"}
    layout = ["parallel=fsdp", "parallel.num_nodes=2", SHARDED]
    agents = [lab.start(*layout, name="null", prefix=torchrun(port, 2, n), env=env) for n in (0, 1)]
    outputs = [agent.communicate(timeout=180)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    assert len(list(lab.folder.iterdir())) == 2  # the run, and `latest`
    assert_same_result(Run(lab.folder / "latest"), shared_lab.reference())


@pytest.mark.slow
def test_no_worker_outlives_a_killed_torchrun(lab):
    process, family = started(lab, "parallel=ddp", prefix=torchrun(free_port()))
    process.kill()
    assert_gone(family)


@pytest.mark.slow
def test_a_requeued_slurm_job_continues(lab, shared_lab):
    """Two tasks with the environment that srun gives them."""

    def srun(*more):
        env = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
        env |= {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_JOB_NAME": "dragon"}
        env |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
        places = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        tasks = [lab.start("parallel=ddp", *more, name="null", env=env | at) for at in places]
        return [(task.communicate(timeout=180), task.returncode)[1] for task in tasks]

    assert srun(*fault("SIGUSR1", 6, rank=1)) == [138, 138]
    assert srun() == [0, 0]
    assert_same_result(Run(lab.folder / "slurm-77"), shared_lab.reference())


@pytest.mark.parametrize(
    "layout", [[], ["parallel=ddp", "parallel.devices=4"], ["parallel=ddp", "parallel.num_nodes=2"]]
)
def test_a_launcher_with_another_world_is_refused(lab, layout, monkeypatch):
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    for key, value in env.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(UsageError, match=r"started 2 processes .* parallel.devices=2"):
        lab.train(*layout)
