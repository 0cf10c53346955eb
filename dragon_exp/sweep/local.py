"""Run the jobs of a sweep or a bundle on this machine, each in processes of its own."""

import dataclasses
import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection, wait
from typing import Literal

from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.launch import local_ranks
from dragon_exp.launch.cluster import find_launcher
from dragon_exp.launch.local_ranks import Slot
from dragon_exp.launch.resolve_config import resolve_config
from dragon_exp.launch.run import recording_failure
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder, agent_run
from dragon_exp.signals import Signals
from dragon_exp.sweep.status import JobStatus

# Yields the pipes to wait on, and returns the job's status.
RunningJob = Generator[list[Connection], None, JobStatus]


def refuse_launchers(what: str) -> None:
    local_ranks.refuse_unguarded_script()
    if launcher := find_launcher():
        raise UsageError(
            f"A {what} cannot run under {launcher.name}: each job needs fresh processes, so that "
            "one's failure cannot hang the next. Start it once, with parallel.devices=N. For "
            "several nodes, use -m hydra/launcher=submitit_slurm."
        )
    if agent_run():
        raise UsageError(f"`wandb agent` expects one run, not a {what}. Let the agent sweep.")


def share_gpus(gpus: Sequence[str], jobs: int) -> list[list[str]]:
    """The GPUs of each job. If there are more jobs than GPUs, jobs share them."""
    size = max(1, len(gpus) // jobs)
    return [[gpus[(job * size + at) % len(gpus)] for at in range(size)] for job in range(jobs)]


class Pool:
    """Runs up to `side_by_side` jobs at a time."""

    def __init__(self, side_by_side: int | Literal["auto"] = 1) -> None:
        self._wanted = side_by_side
        self._machine = Machine()
        self._slots: list[Slot] = []

    def prepare(self, configs: Sequence[Config]) -> Machine:
        """Divide the machine, and return a job's share of it. This imports torch."""
        if any(config.parallel.num_nodes > 1 for config in configs):
            raise UsageError(
                "parallel.num_nodes above 1 needs a cluster. Use -m hydra/launcher=submitit_slurm."
            )
        if self._slots:
            return self._machine
        local_ranks.PRELOAD.extend({name for config in configs for name in config.logger.preload})
        has_deepspeed = any(config.parallel.uses_deepspeed for config in configs)
        if not has_deepspeed:
            local_ranks.start_fork_server()
        import torch

        from dragon_exp.hardware.devices import this_machine

        machine = this_machine()
        layouts = [resolve_layout(config, machine) for config in configs]
        if has_deepspeed and not machine.gpus:  # with a GPU, preloading it might initialize CUDA
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
            local_ranks.PRELOAD.append("dragon_exp.parallel.deepspeed.preload")
        local_ranks.start_fork_server()
        on_gpus = any(layout.accelerator == "cuda" for layout in layouts)
        jobs = self._wanted
        if jobs == "auto":
            places = machine.gpus if on_gpus else torch.get_num_threads()
            jobs = max(1, places // max(layout.devices for layout in layouts))
        self._machine, self._slots = machine, [Slot(jobs)] * jobs
        if on_gpus and jobs > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",") if visible else [str(gpu) for gpu in range(machine.gpus)]
            shares = share_gpus(gpus[: machine.gpus], jobs)
            self._machine = dataclasses.replace(machine, gpus=len(shares[0]))
            self._slots = [Slot(jobs, {"CUDA_VISIBLE_DEVICES": ",".join(s)}) for s in shares]
        return self._machine

    def run(self, configs: Sequence[Config], signals: Signals) -> Iterator[JobStatus]:
        """Yield each job's outcome as it ends. After a signal, no further job starts."""
        queue, running = list(configs), dict[int, RunningJob]()
        with ExitStack() as stack:
            while running or (queue and not signals.received):
                for place, slot in enumerate(self._slots):
                    if place not in running and queue and not signals.received:
                        job = self._run_job(queue.pop(0), slot, signals)
                        running[place] = stack.enter_context(closing(job))
                pipes = []
                for place, job in list(running.items()):
                    try:
                        pipes += next(job)
                    except StopIteration as end:
                        del running[place]
                        yield end.value
                if pipes:
                    wait(pipes, timeout=0.1)

    def _run_job(self, config: Config, slot: Slot, signals: Signals) -> RunningJob:
        from dragon_exp.launch.open_run import open_run

        folder = RunFolder.of(config.run)
        log.info(f"\nStarting {folder.path.name}")
        try:
            resolved = resolve_config(config, folder, self._machine)
            with open_run(*resolved, folder, time.time()) as job:
                if job:
                    with recording_failure(folder):
                        yield from local_ranks.watch_ranks(job, signals, slot)
        except Exception as error:
            return JobStatus.of(folder, local_ranks.describe_failure(error))
        return JobStatus.of(folder)
