"""Run a config: in this process, in ranks of our own, or as one of a launcher's ranks."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from dragon_exp.config.schema import Config
from dragon_exp.config.tags import data_keys, result_keys
from dragon_exp.errors import RunError, UsageError
from dragon_exp.launch import local_ranks as processes
from dragon_exp.launch.cluster import Launcher, find_launcher, follow_parent
from dragon_exp.config.layout import resolve_layout
from dragon_exp.runs.console import log, logging_to
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.job import Job, Result
from dragon_exp.signals import Signals


def launch(config: Config, signals: Signals | None = None) -> Result:
    """Train, and return how the run ended. A failed run raises `RunError`."""
    started, launcher, signals = time.time(), find_launcher(), signals or Signals()
    processes.refuse_unguarded_script()
    if launcher and (launcher.world > 1 or config.parallel.name != "single"):
        return _as_launched_rank(config, launcher, started, signals)
    if config.parallel.num_nodes > 1:
        raise UsageError(
            f"parallel.num_nodes={config.parallel.num_nodes} needs a launcher. Start the same "
            "command on every node with torchrun or srun."
        )
    if config.parallel.name != "single":
        processes.start_server()
    # These import torch, which takes seconds.
    from dragon_exp.hardware.devices import this_machine
    from dragon_exp.launch.open_run import opened_run
    from dragon_exp.parallel.ranks import Ranks
    from dragon_exp.train.fit import fit

    with _folder(config) as folder, opened_run(config, folder, this_machine(), started) as job:
        if job:
            with signals.listening(), recording_failure(folder):
                if job.layout.name == "single":
                    fit(job, Ranks.alone(job.layout), signals)
                else:
                    processes.run_ranks(job, signals)
        return Result.of(folder)


def _folder(config: Config) -> AbstractContextManager[RunFolder]:
    settings = {"command": "train"} | result_keys(config) | data_keys(config)
    return RunFolder.claimed(config.run, settings)


def _as_launched_rank(
    config: Config, launcher: Launcher, started: float, signals: Signals
) -> Result:
    """Rank 0 names the run, checks it and holds its folder; the others take its word."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        follow_parent()
    from dragon_exp.hardware.devices import this_machine
    from dragon_exp.launch import rendezvous
    from dragon_exp.launch.open_run import opened_run
    from dragon_exp.train.fit import fit

    machine = this_machine(launcher.per_node)
    layout = resolve_layout(config, machine)
    launcher.check(layout)
    ranks = rendezvous.join(launcher, config, layout)
    with ExitStack() as stack:
        opened: tuple[RunFolder, Job | None] | UsageError | RunError | None = None
        if ranks.rank == 0:  # if another rank looked for the folder now, NFS might cache the miss
            try:
                folder = stack.enter_context(_folder(config))
                opened = folder, stack.enter_context(opened_run(config, folder, machine, started))
            except UsageError as error:
                opened = error
            except Exception as error:
                opened = RunError(processes.describe_failure(error, 0))
        ranks.wait_for_all()  # rank 0 may tokenize for hours
        opened = ranks.broadcast(opened)
        if isinstance(opened, Exception):
            raise opened
        assert opened
        folder, job = opened
        stack.enter_context(signals.listening())
        if job:
            with recording_failure(folder, ranks.rank):
                fit(job, ranks, signals)
        # The launcher ends every rank when one exits with a signal's code, so leave together.
        ranks.wait_for_all()
        return ranks.broadcast(Result.of(folder) if ranks.rank == 0 else None)  # type: ignore[return-value]


@contextmanager
def recording_failure(folder: RunFolder, rank: int | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = processes.describe_failure(error, rank)
        with suppress(OSError), logging_to(folder.log_file):  # the disk may be what failed
            log.debug(message)
            if folder.summary().get("status") != "failed":  # the first rank to fail has the cause
                folder.update_summary(status="failed", stop_reason="error", error=message)
        raise RunError(message) from error
