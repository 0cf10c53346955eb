"""Run a sweep's jobs through submitit: as a SLURM array, or on this machine."""

import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from omegaconf import DictConfig

from dragon_exp.config.layout import Machine
from dragon_exp.config.schema import Config
from dragon_exp.errors import RunError, UsageError, require_extra
from dragon_exp.launch.run import launch
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.signals import Signals
from dragon_exp.sweep.hydra_options import read_options
from dragon_exp.sweep.status import JobStatus

_CLUSTERS = {"LocalLauncher": "local", "SlurmLauncher": "slurm"}  # by the end of `_target_`
# submitit takes these as they are, and any other parameter with the cluster's name before it.
_UNPREFIXED = {
    *("name", "timeout_min", "nodes", "tasks_per_node"),
    *("cpus_per_task", "gpus_per_node", "mem_gb", "stderr_to_stdout"),
}


class Submitter:
    """Has the interface of `Pool`, but submits the jobs. `config` has the `hydra` node."""

    def __init__(self, config: DictConfig) -> None:
        choice = f"hydra/launcher={config.hydra.runtime.choices['hydra/launcher']}"
        config.hydra.job.name = "dragon_exp"
        self._options = read_options(config.hydra.launcher, "hydra.launcher")
        self._cluster = _CLUSTERS.get(self._options.pop("_target_", "").rpartition(".")[2])
        if self._cluster is None:
            raise UsageError(
                f"{choice} is not supported. Use submitit_slurm or submitit_local, or --jobs N to "
                "run jobs side by side."
            )
        require_extra(choice, "submitit", "submitit")
        self._is_local = self._cluster == "local"
        self._folder = self._options.pop("submitit_folder", None)
        if self._folder is None:
            raise UsageError("hydra.launcher.submitit_folder must name a folder for the logs.")

    def prepare(self, configs: Sequence[Config]) -> Machine:
        """Check that the jobs fit the requested resources, and return the machine of one job."""
        options = self._options
        nodes, tasks = options.get("nodes", 1), options.get("tasks_per_node", 1)
        is_launched = nodes * tasks > 1  # srun starts the ranks
        if self._is_local and is_launched:
            raise UsageError(
                "submitit_local runs a job as one task. Use parallel.devices=N in place of "
                "hydra.launcher.tasks_per_node and nodes."
            )
        gres = re.search(r"gpu(?::[^:,]*)??(?::(\d+))?(?:,|$)", options.get("gres", ""))
        gpus = options.get("gpus_per_node") or options.get("gpus_per_task", 0) * tasks
        gpus = gpus or (int(gres[1] or 1) if gres else 0)
        for parallel in (config.parallel for config in configs):
            fits = parallel.devices in ("auto", tasks) and parallel.name != "single"
            if parallel.num_nodes != nodes or (is_launched and not fits):
                raise UsageError(
                    f"hydra.launcher asks for {nodes} node(s) of {tasks} task(s), which "
                    f"parallel={parallel.name} does not fit. Make parallel.num_nodes and "
                    "parallel.devices match hydra.launcher.nodes and tasks_per_node."
                )
        if not self._is_local and shutil.which("sbatch") is None:
            raise UsageError(
                "submitit_slurm needs SLURM's sbatch. Give the command on a login node, or use "
                "hydra/launcher=basic to run the jobs here."
            )
        with tempfile.TemporaryDirectory() as folder:  # a refused sweep must leave no folder
            self._executor(folder)
        return Machine(gpus, bf16=True, launched=tasks if is_launched else None)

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
                    # Sent again at every poll, since a job ignores it while it starts.
                    with suppress(ProcessLookupError):
                        os.kill(int(job.job_id), signal.SIGTERM)
                elif signals.received and not is_stopping:
                    job.cancel(check=False)
                # One query of SLURM updates every job's state, so only the first job forces it.
                if job.done(force_check=is_stopping and job is waiting[0][0]):
                    waiting.remove((job, config))
                    yield self._outcome(job, RunFolder.of(config.run), is_stopping)
            is_stopping = bool(signals.received)

    def _executor(self, folder: str) -> Any:
        import submitit

        options = {
            key if key in _UNPREFIXED else f"{self._cluster}_{key}": value
            for key, value in self._options.items()
        }
        requeues = {key: options.pop(key) for key in list(options) if key.endswith("_num_timeout")}
        try:
            executor = submitit.AutoExecutor(folder, self._cluster, **requeues)
            executor.update_parameters(**options)
        except (NameError, RuntimeError, ValueError) as error:  # NameError is an unknown key
            cause = str(error).partition("\n")[0]
            raise UsageError(f"Cannot set up hydra.launcher: {cause}") from None
        return executor

    def _submit(self, configs: Sequence[Config]) -> list[Any]:
        try:
            return self._executor(self._folder).map_array(_Task(list(sys.path)), configs)
        except (RuntimeError, ValueError, OSError) as error:
            raise RunError(f"Cannot submit the jobs: {error}") from None

    def _outcome(self, job: Any, folder: RunFolder, was_stopped: bool) -> JobStatus:
        # A cluster's disk may show the result late, and submitit waits for it.
        if job.paths.result_pickle.exists() or not (self._is_local or was_stopped):
            with suppress(Exception):
                return JobStatus.of(folder, job.results()[0])
        outcome = JobStatus.of(folder)
        if outcome.status in ("finished", "failed") or (
            was_stopped and outcome.status != "running"
        ):
            return outcome
        error = f"Job {job.job_id} ended without a result. See {job.paths.stderr}"
        if outcome.status == "running":
            folder.update_summary(status="failed", stop_reason="error", error=error)
        return JobStatus.of(folder, error)


class _SignalHistory(Signals):
    """Records every signal, since SLURM may send SIGTERM just before the requeue signal."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def record(self, number: int, frame: FrameType | None = None) -> None:
        self.seen.add(number)
        super().record(number, frame)


@dataclass
class _Task:
    """What submitit runs on the node. It gets a checked config, and composes none of its own."""

    path: list[str]  # the submitting process's sys.path

    def checkpoint(self, config: Config) -> Any:
        """submitit calls this to requeue the job."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, config)

    def __call__(self, config: Config) -> str | None:
        """Train, and return the error, if any."""
        import submitit

        sys.path += [folder for folder in self.path if folder not in sys.path]
        signals = _SignalHistory()
        try:
            with signals.listening():
                result = launch(config, signals)
        except (RunError, UsageError) as error:
            return str(error)
        requeue = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        if result.status == "stopped" and requeue in signals.seen:
            signal.raise_signal(requeue)  # the run is saved, so let submitit's handler requeue it
        return None
