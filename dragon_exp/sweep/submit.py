"""Run a sweep's jobs through Hydra's submitit launcher: as a SLURM array, or on this machine."""

import copy
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf, open_dict

from dragon_exp.config.layout import Machine
from dragon_exp.config.schema import Config
from dragon_exp.errors import RunError, UsageError
from dragon_exp.launch.run import launch
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.signals import Signals
from dragon_exp.sweep.search import hydra_context
from dragon_exp.sweep.status import JobStatus


class Submitter:
    """Does for a cluster what `Pool` does for this machine. `config` has the `hydra` node."""

    def __init__(self, config: DictConfig) -> None:
        self._config = OmegaConf.masked_copy(copy.deepcopy(config), "hydra")
        node = self._config.hydra
        self._options, self._is_local = node.launcher, "LocalLauncher" in node.launcher._target_
        if "submitit_launcher" not in node.launcher._target_:
            raise UsageError(
                f"hydra/launcher={node.runtime.choices['hydra/launcher']} is not supported. Use "
                "submitit_slurm or submitit_local, or --jobs N to run jobs side by side."
            )
        # A job makes its own folder and log, so Hydra is to make none.
        node.job.name, node.job.chdir, node.output_subdir = "dragon_exp", False, None
        node.sweep.subdir, node.sweeper = "", None
        node.job_logging = {"version": 1, "root": None, "disable_existing_loggers": False}

    def prepare(self, configs: Sequence[Config]) -> Machine:
        """The machine that a job will get."""
        options = self._options
        tasks = options.tasks_per_node
        if self._is_local and tasks * options.nodes > 1:
            raise UsageError(
                "submitit_local runs a job as one task. Use parallel.devices=N in place of "
                "hydra.launcher.tasks_per_node and nodes."
            )
        gres = re.search(r"gpu(?::[^:,]*)??(?::(\d+))?(?:,|$)", options.get("gres") or "")
        gpus = options.gpus_per_node or (options.get("gpus_per_task") or 0) * tasks
        gpus = gpus or (int(gres[1] or 1) if gres else 0)
        for parallel in (config.parallel for config in configs):
            is_launched = tasks * options.nodes > 1
            fits = parallel.devices in ("auto", tasks) and parallel.name != "single"
            if parallel.num_nodes != options.nodes or (is_launched and not fits):
                raise UsageError(
                    f"hydra.launcher asks for {options.nodes} node(s) of {tasks} task(s), which "
                    f"parallel={parallel.name} does not fit. Make parallel.num_nodes and "
                    "parallel.devices match hydra.launcher.nodes and tasks_per_node."
                )
        if not self._is_local and shutil.which("sbatch") is None:
            raise UsageError(
                "submitit_slurm needs SLURM's sbatch. Give the command on a login node, or use "
                "hydra/launcher=basic to run the jobs here."
            )
        return Machine(gpus, bf16=True, launched=tasks if tasks * options.nodes > 1 else None)

    def run(self, configs: Sequence[Config], signals: Signals) -> Iterator[JobStatus]:
        """Yield each job's outcome as it ends. A signal stops them all."""
        waiting = list(zip(self._submit(configs), configs, strict=True)) if configs else []
        for job, config in waiting:
            log.info(f"Submitted {config.run.name} as job {job.job_id}")
        is_stopping = False
        while waiting:
            time.sleep(0.2 if self._is_local else 1)
            for job, config in list(waiting):
                if signals.received and self._is_local and not job.done():
                    with suppress(ProcessLookupError):  # again and again: a starting job ignores it
                        os.kill(int(job.job_id), signal.SIGTERM)
                elif signals.received and not is_stopping:
                    job.cancel(check=False)
                # One question to SLURM updates every job's state.
                if job.done(force_check=is_stopping and job is waiting[0][0]):
                    waiting.remove((job, config))
                    yield self._outcome(job, RunFolder.of(config.run), is_stopping)
            is_stopping = bool(signals.received)

    def _submit(self, configs: Sequence[Config]) -> list[Any]:
        import submitit

        task = _Task(list(configs), list(sys.path))
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context(task), task_function=task, config=self._config
        )
        jobs: list[Any] = []
        map_array = submitit.AutoExecutor.map_array

        # The launcher would wait for the jobs in order, and give up on all when one is killed.
        def keep(*arguments: Any) -> list[Any]:
            jobs.extend(map_array(*arguments))
            return []

        submitit.AutoExecutor.map_array = keep  # type: ignore[assignment]
        try:
            launcher.launch([[str(index)] for index in range(len(configs))], 0)
        except (RuntimeError, ValueError, OSError) as error:
            raise RunError(f"Cannot submit the jobs: {error}") from None
        finally:
            del submitit.AutoExecutor.map_array  # it is inherited
        return jobs

    def _outcome(self, job: Any, folder: RunFolder, was_stopped: bool) -> JobStatus:
        # A cluster's disk may show the result late, and submitit waits for it.
        if job.paths.result_pickle.exists() or not (self._is_local or was_stopped):
            with suppress(Exception):
                return JobStatus.of(folder, job.results()[0].return_value)
        outcome = JobStatus.of(folder)
        if outcome.status in ("finished", "failed") or (
            was_stopped and outcome.status != "running"
        ):
            return outcome
        error = f"Job {job.job_id} ended without a result. See {job.paths.stderr}"
        if outcome.status == "running":
            folder.update_summary(status="failed", stop_reason="error", error=error)
        return JobStatus.of(folder, error)


class _AllSignals(Signals):
    """SLURM may send SIGTERM just before the signal that asks for a requeue."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def record(self, number: int, frame: FrameType | None = None) -> None:
        self.seen.add(number)
        super().record(number, frame)


@dataclass
class _Task:
    """Goes to the node. It is Hydra's config loader too, so that what was checked is what runs."""

    configs: list[Config]
    path: list[str]

    def load_sweep_config(self, config: DictConfig, overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(config)
        with open_dict(config):
            config.index = int(overrides[0])
        return config

    def __call__(self, chosen: Mapping[str, int]) -> str | None:
        """Returns the error, if any."""
        import submitit

        sys.path += [folder for folder in self.path if folder not in sys.path]
        signals = _AllSignals()
        try:
            with signals.listening():
                result = launch(self.configs[chosen["index"]], signals)
        except (RunError, UsageError) as error:
            return str(error)
        requeue = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        if result.status == "stopped" and requeue in signals.seen:
            signal.raise_signal(requeue)  # the run is saved, so submitit's handler may have it
        return None
