"""The path of one run: check the config, resolve it, open the folder, start the ranks, fit."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from dragon_exp import startup_gc
from dragon_exp.config.custom import custom_nodes
from dragon_exp.config.layout import resolve_layout
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import data_keys, result_keys
from dragon_exp.errors import RunError, UsageError
from dragon_exp.launch import local_ranks
from dragon_exp.launch.check_config import check_config
from dragon_exp.launch.cluster import Launcher, exit_with_parent, find_launcher
from dragon_exp.launch.lean_imports import bytecode_advice, skip_unused_metrics
from dragon_exp.launch.resolve_config import resolve_config
from dragon_exp.runs.console import log, logging_to
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.job import Job, Result
from dragon_exp.signals import Signals


def launch(composed: Mapping[Any, Any] | Config, signals: Signals | None = None) -> Result:
    """Train a config from `compose_config`, and return how the run ended.

    Bad input raises `UsageError` before anything is written. A failed run raises `RunError`.
    """
    started, signals = time.time(), signals or Signals()
    config = check_config(composed)
    if launcher := _external_launcher(config):
        return _as_launched_rank(config, launcher, started, signals)
    if config.parallel.name != "single":
        local_ranks.start_fork_server()
    if startup_gc.is_starting() and not any(custom_nodes(config)):  # no code of a user's will run
        skip_unused_metrics()
    # These import torch, which takes seconds.
    from dragon_exp.hardware.devices import this_machine
    from dragon_exp.launch.open_run import open_run

    if startup_gc.is_starting() and (advice := bytecode_advice()):
        log.info(advice)
    with _claim_folder(config) as folder:
        config, layout, stored = resolve_config(config, folder, this_machine())
        with open_run(config, layout, stored, folder, started) as job:
            if job:  # there is none if the run has finished already
                with signals.listening(), recording_failure(folder):
                    local_ranks.fit_on_ranks(job, signals)
            return Result.of(folder)


def _external_launcher(config: Config) -> Launcher | None:
    """torchrun or srun, if one of them has started this process as a rank."""
    launcher = find_launcher()
    local_ranks.refuse_unguarded_script()
    if launcher and (launcher.world > 1 or config.parallel.name != "single"):
        return launcher
    if config.parallel.num_nodes > 1:
        raise UsageError(
            f"parallel.num_nodes={config.parallel.num_nodes} needs a launcher. Start the same "
            "command on every node with torchrun or srun."
        )
    return None


def _claim_folder(config: Config) -> AbstractContextManager[RunFolder]:
    """Choose the run's folder. A requeued SLURM job finds it again by these settings."""
    settings = {"command": "train"} | result_keys(config) | data_keys(config)
    return RunFolder.claimed(config.run, settings)


def _as_launched_rank(
    config: Config, launcher: Launcher, started: float, signals: Signals
) -> Result:
    """`launch` under torchrun or srun. Rank 0 opens the run, and broadcasts its job or error."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent()
    from dragon_exp.hardware.devices import this_machine
    from dragon_exp.launch import rendezvous
    from dragon_exp.launch.open_run import open_run
    from dragon_exp.training.fit import fit

    machine = this_machine(launcher.per_node)
    layout = resolve_layout(config, machine)
    launcher.check(layout)
    ranks = rendezvous.join(launcher, config, layout)
    with ExitStack() as stack:
        opened: tuple[RunFolder, Job | None] | UsageError | RunError | None = None
        if ranks.rank == 0:  # if another rank looked for the folder now, NFS might cache the miss
            try:
                folder = stack.enter_context(_claim_folder(config))
                resolved = resolve_config(config, folder, machine)
                opened = folder, stack.enter_context(open_run(*resolved, folder, started))
            except UsageError as error:
                opened = error
            except Exception as error:
                opened = RunError(local_ranks.describe_failure(error, 0))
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
    """Write an error into the run's log and summary, and raise it as a `RunError`."""
    try:
        yield
    except Exception as error:
        message = local_ranks.describe_failure(error, rank)
        with suppress(OSError), logging_to(folder.log_file):  # the disk may be what failed
            log.debug(message)
            if folder.summary().get("status") != "failed":  # the first rank to fail has the cause
                folder.update_summary(status="failed", stop_reason="error", error=message)
        raise RunError(message) from error
