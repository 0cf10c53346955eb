"""data.workers changes where batches are read, and nothing else."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.launch.local_ranks import start_fork_server
from dragon_exp.step.batches import Batches
from tests.data.test_own_data import Counting
from tests.own_code import Points, fault
from tests.support import Run, assert_identical, wait_until
from tests.test_own_code import REGRESSION

WORKERS = "data.workers=2"


class Witnessed(Points):
    """Leaves a file for each process that reads an item, and can fail or dawdle in a worker."""

    def __init__(self, folder, trouble=None):
        self.folder, self.trouble = Path(folder), trouble

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            (self.folder / f"worker-{os.getpid()}").touch()
            if self.trouble == "dawdle":
                time.sleep(0.002)
            elif self.trouble:
                raise {"refuse": UsageError, "crash": KeyError}[self.trouble]("planted")
        return super().__getitem__(index)


def witnessed(lab, *more):
    keys = [f"data._target_={__name__}.Witnessed", f"+data.folder={lab.folder}"]
    return [*REGRESSION, *keys, WORKERS, *more]


def workers_of(lab):
    return [int(file.name.partition("-")[2]) for file in lab.folder.glob("worker-*")]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@settings(max_examples=3)
@given(st.sampled_from([1, 20, 40]), st.integers(1, 3), st.integers(0, 1), st.integers(0, 99))
def test_workers_read_the_same_batches(micro_batch_size, workers, rank, start):
    plain, ahead = (
        Batches(Counting(80), 0, 80, micro_batch_size, rank, 2, workers=count)
        for count in (0, workers)
    )
    steps, before = range(start, start + 2), torch.get_rng_state()
    wanted = tree_leaves([[plain.training(step) for step in steps], list(plain.validation())])
    found = tree_leaves([list(ahead.steps(steps)), list(ahead.validation())])
    assert list(map(repr, found)) == list(map(repr, wanted))
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("task", ["lm", pytest.param("lm_stream", marks=pytest.mark.slow)])
def test_text_gives_the_same_run(lab, shared_lab, task):
    own = [f"task={task}", "trainer.max_steps=5"]
    lab.train(*own, WORKERS, "trainer.stop_at=2")
    assert_identical(lab.train(*own, "data.workers=1"), shared_lab.reference(*own))


def test_random_items_give_the_same_run_and_eval(lab, shared_lab, command):
    run = lab.train(*witnessed(lab))
    assert_identical(run, shared_lab.reference(*REGRESSION))
    count = len(workers_of(lab))
    assert count >= 2 and all(map(is_gone, workers_of(lab)))
    loss = command("eval", run.path, "--trust-code")["val/loss"]
    assert loss == pytest.approx(run.series("val/loss")[12]) and len(workers_of(lab)) > count


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("refuse", "^planted$"), ("crash", r"(?s)worker process.*KeyError: 'planted'")],
)
def test_an_error_in_a_worker_ends_the_run(lab, trouble, message):
    with pytest.raises(RunError, match=message):
        lab.train(*witnessed(lab, f"+data.trouble={trouble}"))
    wait_until(lambda: all(map(is_gone, workers_of(lab))), 10)


def test_no_worker_outlives_a_failed_run(lab):
    with pytest.raises(RunError, match="planted") as held:
        lab.train(*witnessed(lab, *fault("raise", 3)))
    assert held.traceback and workers_of(lab) and not multiprocessing.active_children()


def train_in_a_group_of_its_own(overrides):
    os.setsid()
    dragon_exp.train(dragon_exp.compose(overrides))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_signal_to_every_process_saves_and_a_killed_run_frees_its_folder(lab, number):
    own = witnessed(lab, "+data.trouble=dawdle", "trainer.max_steps=9999", "trainer.val_every=0")
    arguments = (lab.overrides(*own),)
    process = start_fork_server().Process(target=train_in_a_group_of_its_own, args=arguments)
    process.start()
    metrics = lab.folder / "run" / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 3)
    (os.killpg if number == signal.SIGTERM else os.kill)(process.pid, number)
    process.join()
    wait_until(lambda: all(map(is_gone, workers_of(lab))), 4)  # torch's own watch takes 5
    summary = Run(metrics.parent).summary
    assert summary["stop_reason"] == ("SIGTERM" if number == signal.SIGTERM else None)
