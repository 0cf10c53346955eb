"""Start a job's ranks on this machine, pass signals on to them, and leave none behind.

Each job gets fresh processes, since DeepSpeed leaves global state. They are forked from a server
that has imported torch once. torch's elastic launcher does not fit here: it kills its workers on
a signal instead of letting them save, and they outlive it when it is killed.
"""

import atexit
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from multiprocessing import forkserver, util
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, cast

from dragon_exp.config.memory import memory_advice
from dragon_exp.errors import RunError, UsageError
from dragon_exp.runs.files import DISK_FULL, write_text
from dragon_exp.runs.job import Job
from dragon_exp.signals import Signals

PRELOAD = ["dragon_exp.launch.preload", "dragon_exp.training.fit", "torch._dynamo"]
_GRACE_SECONDS = 5  # for rank 0 to tell W&B of another rank's failure


class Failure(NamedTuple):
    at: float
    message: str


@dataclass(frozen=True)
class Slot:
    """A job's share of the machine."""

    jobs: int = 1  # how many run side by side
    env: Mapping[str, str] = field(default_factory=dict)


@cache
def start_fork_server() -> Any:
    """The context to start ranks from. Call it early, so its import of torch overlaps yours."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    forkserver.ensure_running()
    atexit.register(_kill, forkserver._forkserver._forkserver_pid)  # type: ignore[attr-defined]
    return context


def refuse_unguarded_script() -> None:
    """A rank imports the main script again, which must not start a run of its own."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise UsageError('To train on several ranks, call train under if __name__ == "__main__":')


def fit_on_ranks(job: Job, signals: Signals) -> None:
    """Call `fit`: in this process for parallel=single, and otherwise in a new one for each rank."""
    from dragon_exp.parallel.ranks import Ranks
    from dragon_exp.training.fit import fit

    if job.layout.name == "single":
        return fit(job, Ranks.alone(job.layout), signals)
    with closing(watch_ranks(job, signals, Slot())) as watching:
        for pipes in watching:
            wait(pipes, timeout=0.1)


def watch_ranks(job: Job, signals: Signals, slot: Slot) -> Generator[list[Connection], None, None]:
    """Run a job, yielding the pipes to wait on, so that one loop can watch several jobs."""
    context, processes, pipes = start_fork_server(), [], []
    # The server has only the environment of its own start.
    slot = Slot(slot.jobs, {**os.environ, **slot.env})
    stdout_to_stderr = sys.stdout is sys.stderr  # as under --json
    with tempfile.TemporaryDirectory(prefix="dragon_exp-") as folder:
        # torch's store retries for ever on a full disk, so find that out first.
        write_text(Path(folder, "room"), " " * 2**16)
        Path(folder, "room").unlink()
        address = f"file://{Path(folder, 'store')}"
        try:
            for rank in range(job.layout.world):
                ours, theirs = context.Pipe()
                arguments = (job, rank, address, slot, stdout_to_stderr, theirs)
                processes.append(context.Process(target=_rank_main, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            yield from _supervise(job, processes, pipes, signals)
        finally:
            for process in processes[1:]:
                process.kill()
            for process in processes:
                process.join(_GRACE_SECONDS if process.pid else 0)
                process.kill()
            for pipe in pipes:
                pipe.close()


def _supervise(
    job: Job, processes: list[Any], pipes: list[Connection], signals: Signals
) -> Iterator[list[Connection]]:
    """Wait for every rank's report, and raise the first failure."""
    waiting, forwarded = list(pipes), False
    while waiting:
        yield waiting
        failures = []
        for pipe in cast(list[Connection], wait(waiting, timeout=0)):
            rank = pipes.index(pipe)
            waiting.remove(pipe)
            try:
                failures.append(pipe.recv())
            except (EOFError, OSError):
                processes[rank].join(1)
                ending = _describe_exit(job, processes[rank].exitcode)
                failures.append(Failure(0, f"Rank {rank} {ending}"))
        if any(failures):
            raise RunError(min(filter(None, failures)).message)
        if signals.received and not forwarded:
            forwarded = True
            for pipe in waiting:
                with suppress(OSError):
                    pipe.send(signals.received)


def _describe_exit(job: Job, code: int | None) -> str:
    if code is None or code >= 0:
        return f"died with exit code {code}."
    hint = f", perhaps for lack of memory. {memory_advice(job.config, job.layout)}"
    return f"was killed by {signal.Signals(-code).name}{hint if -code == signal.SIGKILL else '.'}"


def _rank_main(
    job: Job, rank: int, address: str, slot: Slot, stdout_to_stderr: bool, pipe: Connection
) -> None:
    with Signals().listening() as signals:
        threading.Thread(target=_receive_signals, args=(pipe, signals), daemon=True).start()
        os.environ.clear()
        os.environ.update(slot.env)
        if slot.jobs > 1:  # lines of several jobs would be unreadable, and each has its log
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        elif stdout_to_stderr:
            os.dup2(2, 1)
        failure, is_alone = None, job.layout.name == "single"
        try:
            import torch

            from dragon_exp.parallel.ranks import Ranks
            from dragon_exp.training.fit import fit

            if "OMP_NUM_THREADS" not in slot.env:
                processes = job.layout.devices * slot.jobs
                torch.set_num_threads(max(1, torch.get_num_threads() // processes))
            if is_alone:
                ranks = Ranks.alone(job.layout)
            else:
                minutes = job.config.parallel.timeout_minutes
                ranks = Ranks.join(job.layout, rank, rank, address, minutes)
            fit(job, ranks, signals)
            ranks.wait_for_all()  # a rank that left early would cut the last messages short
            # os._exit skips these, and Python would then warn that a library's locks were leaked.
            util._run_finalizers(0)  # type: ignore[attr-defined]
        except BaseException as error:
            failure = Failure(time.time(), describe_failure(error, None if is_alone else rank))
        with suppress(OSError):
            sys.stdout.flush()
            pipe.send(failure)
        os._exit(0)  # a normal exit may wait for ever on a broken process group


def describe_failure(error: BaseException, rank: int | None = None) -> str:
    """The message for a failed run. Only an unexpected error gets its traceback."""
    if isinstance(error, RunError | UsageError):
        return str(error)
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return (
            f"Cannot write the run: {error.strerror}. Earlier checkpoints are kept. Make room on "
            "the disk, and give the same command again."
        )
    who = "The run" if rank is None else f"Rank {rank}"
    message = f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if rank is not None and "Timed out waiting" in str(error):  # gloo's words
        message += "\nAnother rank is stuck or slow. If slow, raise parallel.timeout_minutes."
    return message


def _receive_signals(pipe: Connection, signals: Signals) -> None:
    try:
        while True:
            signals.record(pipe.recv())
    except (EOFError, OSError):  # the launcher is gone, and its lock on the run with it
        os._exit(1)


def _kill(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
