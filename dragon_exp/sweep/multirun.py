"""A sweep: check every job, run those that are not finished, and say how each ended."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from omegaconf import DictConfig

from dragon_exp.config.compose import (
    Sources,
    compose_with_hydra,
    escaped,
    key_of,
    quote,
    resolve,
)
from dragon_exp.config.parse import parse
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError, errors_prefixed
from dragon_exp.launch.check_config import check_config
from dragon_exp.launch.compose_config import compose_config
from dragon_exp.launch.resolve_config import with_absolute_paths
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import STATE_FILES, RunFolder
from dragon_exp.runs.names import job_name
from dragon_exp.signals import Signals
from dragon_exp.sweep.axes import FOLDER_KEYS, Axis, last_of_each, split, unquoted
from dragon_exp.sweep.local import Pool, refuse_launchers
from dragon_exp.sweep.search import search
from dragon_exp.sweep.state import SweepState, as_job_of
from dragon_exp.sweep.status import JobStatus
from dragon_exp.sweep.submit import Submitter


@dataclass(frozen=True)
class SweepResult:
    dir: Path
    jobs: list[JobStatus]  # best first
    signal: int  # the signal that stopped the sweep, or 0

    @property
    def exit_code(self) -> int:
        if self.signal:
            return 128 + self.signal
        return int(any(job.status == "failed" or job.signal for job in self.jobs))


def run_sweep(
    overrides: Sequence[str],
    sources: Sources,
    trust_code: bool = False,
    side_by_side: int | Literal["auto"] = 1,
) -> SweepResult:
    """Bad input raises `UsageError` before any job starts. A job's failure is in the result."""
    refuse_launchers("sweep")
    sources = dataclasses.replace(sources, multirun=True)
    config, fixed, axes = read_sweep(overrides, sources)
    run = parse({"run": resolve(config.get("run") or {})}).run
    settings = {"command": "sweep", "file": sources.config_name, "overrides": list(overrides)}
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder.claimed(run, settings))
        config.hydra.sweep.dir = escaped(str(folder.path))
        runner: Pool | Submitter = Pool(side_by_side)
        if not config.hydra.launcher.get("_target_", "").endswith(".BasicLauncher"):
            runner = Submitter(config)
            if side_by_side != 1:
                raise UsageError("--jobs has no effect beside hydra/launcher. Remove one of them.")
        sweep = _Sweep(folder, fixed, axes, sources, trust_code, runner, stack)
        with suppress(_Interrupted):
            search(config, axes, sweep.evaluate)
    return SweepResult(
        folder.path, sorted(sweep.outcomes.values(), key=_sort_key), sweep.signals.received
    )


def read_sweep(
    overrides: Sequence[str], sources: Sources
) -> tuple[DictConfig, list[str], list[Axis]]:
    """The config with its `hydra` node, the overrides that all jobs share, and the swept keys."""
    fixed, _ = split(overrides, sources)
    own = [each for each in fixed if key_of(each).startswith(("hydra.", "hydra/"))]
    groups = [each for each in fixed if "." not in key_of(each) or key_of(each) in FOLDER_KEYS]
    config = compose_with_hydra(last_of_each([*groups, *own]), sources)
    params = resolve(config.hydra.sweeper.get("params") or {})
    given = [each for each in overrides if each not in own]
    return config, *split([*(f"{key}={value}" for key, value in params.items()), *given], sources)


def _loss(job: JobStatus) -> float:
    """A failure scores worst, which steers a search away from it."""
    return math.inf if job.status == "failed" or job.best_loss is None else job.best_loss


def _sort_key(job: JobStatus) -> tuple[bool, float]:
    return job.status != "finished", _loss(job)


class _Interrupted(Exception):
    """Raised after a signal, to end the search."""


class _Sweep:
    def __init__(
        self,
        folder: RunFolder,
        fixed: Sequence[str],
        axes: Sequence[Axis],
        sources: Sources,
        trust_code: bool,
        runner: Pool | Submitter,
        stack: ExitStack,
    ) -> None:
        self.folder, self.fixed, self.runner, self.stack = folder, fixed, runner, stack
        self.sources, self.trust_code = sources, trust_code
        self.axes = {key_of(axis.key): [*map(unquoted, axis.values or ())] for axis in axes}
        self.signals = Signals()
        self.outcomes: dict[str, JobStatus] = {}
        # A new folder is created and locked only once the first batch has passed its checks.
        self._is_locked = (folder.path / STATE_FILES["sweep"]).is_file()
        if self._is_locked:
            stack.enter_context(folder.writing())
        self.state = SweepState(folder)

    def evaluate(self, points: Sequence[Sequence[str]]) -> list[float]:
        """Run a whole grid, or one batch of a search's trials, and return the losses."""
        is_first = not self.outcomes
        try:
            names, jobs = self._plan(points)
        except UsageError as error:
            if is_first:
                raise
            if len(points) > 1:
                return [self.evaluate([point])[0] for point in points]
            # A search may draw values that do not go together, and goes on without them.
            log.warning(str(error))
            name = self._name(points[0])
            self.outcomes[name] = JobStatus(self.folder.path / name, "failed", error=str(error))
            return [math.inf]
        if is_first:
            if not self._is_locked:
                self.stack.enter_context(self.folder.writing())
            self.stack.enter_context(self.signals.listening())
            log.info(f"Sweep  {self.folder.path}")
        self.state.write()
        self._run({name: job for name, job in jobs.items() if name not in self.outcomes})
        return [_loss(self.outcomes[name]) for name in names]

    def _name(self, point: Sequence[str]) -> str:
        return job_name(
            {key_of(each): unquoted(each.partition("=")[2]) for each in point}, self.axes
        )

    def _plan(self, points: Sequence[Sequence[str]]) -> tuple[list[str], dict[str, Config]]:
        """The folder name of each point, and the checked config of each folder."""
        wanted = [(self._name(point), self._configure(point)) for point in points]
        machine = self.runner.prepare([config for _, config in wanted])
        from dragon_exp.sweep.dry_run import dry_run

        state = copy.copy(self.state)
        state.jobs = dict(state.jobs)  # a batch that is refused leaves no trace
        names, jobs = state.assign_folders(wanted, self.axes), {}
        for name, (_, config) in zip(names, wanted, strict=True):
            jobs[name] = config = as_job_of(config, self.folder, name)
            with errors_prefixed(f"Job {name}"):
                if dry_run(config, machine).has_other_data:
                    raise UsageError(
                        "its run was trained on other data than the same files hold now. Restore "
                        "them, or choose another run.dir."
                    )
            config.run.mode = "auto"  # the given mode has been checked, and a requeued job resumes
        self.state = state
        return names, jobs

    def _configure(self, point: Sequence[str]) -> Config:
        overrides = last_of_each([*self.fixed, *point])
        for at, override in enumerate(overrides):
            value = override.partition("=")[2]
            if (key := key_of(override)) in ("run.init_from", "run.fork_from") and value != "null":
                path = self.state.resolve_source(key, unquoted(value))
                overrides[at] = f"{key}={quote(escaped(path))}"
        with errors_prefixed(f"Job {self._name(point)}"):
            return with_absolute_paths(
                check_config(compose_config(overrides, self.sources, self.trust_code))
            )

    def _run(self, jobs: dict[str, Config]) -> None:
        self.outcomes |= {name: JobStatus.of(RunFolder.of(job.run)) for name, job in jobs.items()}
        todo = [job for name, job in jobs.items() if self.outcomes[name].status != "finished"]
        if len(todo) < len(jobs):
            log.info(f"{len(jobs) - len(todo)} of {len(jobs)} jobs have finished already.")
        for outcome in self.runner.run(todo, self.signals):
            self.outcomes[outcome.dir.name] = outcome
            (log.warning if outcome.error else log.info)(f"Job {outcome.dir.name} {outcome}")
        if self.signals.received:
            raise _Interrupted
