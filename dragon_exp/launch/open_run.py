"""Lock a run's folder, new or continued, and make it ready to train in."""

import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dragon_exp.checkpoint.vocabulary import added_tokens
from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset
from dragon_exp.data.contracts import Dataset, Described
from dragon_exp.errors import UsageError
from dragon_exp.launch.check_run import check_folder, check_launch, has_other_data
from dragon_exp.launch.fork import fork_record
from dragon_exp.launch.spec import build_spec
from dragon_exp.models.contracts import Pretrained
from dragon_exp.runs.checkpoints import Checkpoint, clean_up
from dragon_exp.runs.console import log, logging_to
from dragon_exp.runs.files import system_reason, update_link
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.job import Job
from dragon_exp.runs.rows import copy_rows, truncate_rows
from dragon_exp.seeds import restoring_generators


@contextmanager
def open_run(
    config: Config, layout: Layout, stored: Config | None, folder: RunFolder, started: float
) -> Iterator[Job | None]:
    """Check the run, then yield its job while the folder is locked. A finished run yields None."""
    with restoring_generators(), ExitStack() as lock:
        if stored:  # a new folder is locked only after the checks, so that a refusal leaves none
            lock.enter_context(folder.writing())
        checkpoint, weights = check_folder(config, folder, stored)
        dataset = build_dataset(config, weights)
        if (stored or checkpoint) and has_other_data(folder, dataset):
            raise UsageError(
                f"{folder.path} holds a run on other data: {config.data.fingerprint_mismatch}. "
                "Restore them, or choose another run.name."
            )
        if checkpoint and _has_finished(config, folder, checkpoint):
            log.info(f"{config.run.name} has finished already.")
            yield None
            return
        model = check_launch(config, layout, dataset, None if checkpoint else weights)
        if isinstance(model, Pretrained) and not checkpoint:
            model.check_start(config, added_tokens(dataset))
        spec = build_spec(config, layout, model, dataset)
        del model  # a user's model may have real weights, which would stay in memory

        if not stored:
            lock.enter_context(folder.writing())
            if folder.holds_run():
                raise UsageError(f"Another process has just started {folder.path}.")
        deadline = started + (config.trainer.max_seconds or math.inf)
        if config.run.fork_from is not None and weights and not checkpoint:
            checkpoint = Checkpoint(weights.path)
        job = Job(config, layout, folder, weights, checkpoint, dataset.fingerprint, deadline)
        try:
            _write_folder(job, spec)
            with logging_to(folder.log_file):
                _log_header(job, spec, dataset)
        except OSError as error:
            raise UsageError(
                f"Cannot write {folder.path}: {system_reason(error)}. Make room on the disk and "
                "give the same command again, or choose another run.root."
            ) from None
        yield job


def _has_finished(config: Config, folder: RunFolder, checkpoint: Checkpoint) -> bool:
    summary = folder.summary()
    if summary.get("status") != "finished" or summary.get("step") != checkpoint.step:
        return False
    return summary["stop_reason"] != "max_steps" or checkpoint.step >= config.trainer.max_steps


def _write_folder(job: Job, spec: dict[str, Any]) -> None:
    """Store the config and spec, and drop what follows the checkpoint: those steps run again."""
    config, folder, checkpoint = job.config, job.folder, job.checkpoint
    earlier = folder.spec() if folder.spec_file.is_file() else {"id": secrets.token_hex(6)}
    fork: Any = fork_record(checkpoint) if checkpoint and job.starts_fork else earlier.get("fork")
    folder.write_config(config, {"id": earlier["id"], **({"fork": fork} if fork else {}), **spec})
    if fork and job.starts_fork and fork["run"]:
        copy_rows(RunFolder(Path(fork["run"])).metrics_file, folder.metrics_file, fork["step"])
    step = checkpoint.step if checkpoint else 0
    start = {"status": "running", "stop_reason": None, "step": step, "error": None}
    folder.update_summary(**{"last": {}, "best": {}} | folder.summary() | start)
    clean_up(folder.checkpoints, None if job.starts_fork else checkpoint)
    recorded = step if checkpoint and not checkpoint.owes_validation else step - 1
    for file in (folder.metrics_file, folder.samples_file):
        truncate_rows(file, recorded)
    root = Path(config.run.root)
    if folder.path.is_relative_to(root.resolve()) and folder.path != root.resolve():
        update_link(root / "latest", folder.path)


def _log_header(job: Job, spec: dict[str, Any], dataset: Dataset) -> None:
    config, layout = job.config, job.layout
    if layout.note:
        log.info(layout.note)
    ranks = f"{layout.world} process{'es' * (layout.world > 1)}"
    executor = f", {spec['kernel']['executor']} executor" if spec["kernel"]["executor"] else ""
    graph = ", captured" if spec["kernel"]["capture"] == "cuda_graph" else ""
    log.info(f"Run    {job.folder.path}")
    log.info(f"Model  {config.model.name}, {spec['model']['parameters']:,} parameters{executor}")
    if reason := spec["kernel"]["executor_reason"]:
        log.info(f"Layer  runs as written, without the fast kernels: {reason}")
    if isinstance(dataset, Described):
        log.info(f"Data   {dataset.summary_line()}")
    for warning in spec["data"].get("warnings", ()):
        log.warning(warning)
    log.info(f"Layout {layout.name}, {ranks} on {layout.accelerator}, {layout.precision}{graph}")
    if spec["kernel"]["capture"] == "eager":
        log.warning(f"trainer.capture=true: {layout.accelerator} has no graphs; steps run eagerly.")
    if job.checkpoint:
        log.info(f"Continuing from step {job.checkpoint.step}")
