"""Everything that can be refused is refused here, before a run's folder exists."""

import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from dragon_exp.callbacks.artifacts import check_artifacts
from dragon_exp.callbacks.build import build_logger, sample_configs
from dragon_exp.config.distill import ImagesConfig
from dragon_exp.config.layout import Layout, Machine, resolve_layout
from dragon_exp.config.model import DragonConfig
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import differences, result_keys
from dragon_exp.data.build import build_dataset
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.images import summarize_images
from dragon_exp.errors import UsageError
from dragon_exp.models.build import check_weights, outline
from dragon_exp.optim.build import build_optimizer, muon_matrices
from dragon_exp.optim.groups import Groups
from dragon_exp.parallel.build import check_support
from dragon_exp.parallel.storage import read_weights
from dragon_exp.runs.checkpoints import Checkpoint, newest_whole, tidy
from dragon_exp.runs.console import log, logging_to
from dragon_exp.runs.files import point
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.job import Job
from dragon_exp.runs.rows import keep_rows
from dragon_exp.runs.stored import Stored
from dragon_exp.tasks.build import build_task
from dragon_exp.tasks.stream import check_stream
from dragon_exp.workflows.configure import find_source
from dragon_exp.workflows.pin import check_continuation, pin
from dragon_exp.workflows.spec import describe


@contextmanager
def opened_run(
    config: Config, folder: RunFolder, machine: Machine, started: float
) -> Iterator[Job | None]:
    """Check the run, then hold its folder ready to train in. None if it has finished already."""
    with ExitStack() as stack:
        stored = None
        if folder.holds_run():
            stack.enter_context(folder.writing())
            stored = folder.config()
        check_mode(config, folder, stored)
        config = pin(config, folder, stored)
        layout = resolve_layout(config, machine)
        config.trainer.precision = layout.precision  # type: ignore[assignment]
        if stored:
            check_continuation(config, stored, folder)
        checkpoint = newest_whole(folder.checkpoints)
        weights = Stored.of(checkpoint) if checkpoint else None
        if weights is None and config.run.init_from is not None:
            weights = find_source(config)
        dataset = build_dataset(config, weights)
        if stored and folder.spec()["data"]["fingerprint"] != dataset.fingerprint:
            what = "the text or its tokens differ (data.path, val_path, encoding or tokenizer)"
            if isinstance(config.data, ImagesConfig):
                what = "the images or the teacher differ (data.path, val_path or task.teacher)"
            raise UsageError(
                f"{folder.path} holds a run on other data: {what}. Restore them, or choose "
                "another run.name."
            )
        if checkpoint and _has_finished(config, folder, checkpoint):
            log.info(f"{config.run.name} has finished already.")
            yield None
            return
        model = check_training(config, layout, dataset)
        if weights and not checkpoint:
            check_source(config, model, weights, dataset)
        spec = describe(config, layout, model, dataset)
        del model  # a user's model is a real one

        if not stored:
            stack.enter_context(folder.writing())
            if folder.holds_run():
                raise UsageError(f"Another process has just started {folder.path}.")
        _make_ready(config, folder, spec, checkpoint)
        with logging_to(folder.log_file):
            _announce(config, layout, folder, spec, checkpoint)
        deadline = started + (config.trainer.max_seconds or math.inf)
        yield Job(config, layout, folder, weights, checkpoint, dataset.fingerprint, deadline)


def check_mode(config: Config, folder: RunFolder, stored: Config | None) -> None:
    folder.check_usable()
    if config.run.mode == "fresh" and stored:
        raise UsageError(
            f"run.mode=fresh, but {folder.path} holds a run. Remove it, or choose another run.name."
        )
    if config.run.mode == "resume" and not (stored and any(folder.checkpoints.glob("step-*"))):
        raise UsageError(
            f"run.mode=resume, but {folder.path} has no checkpoint. Name the run with run.name or "
            "run.dir, or use run.mode=auto."
        )


def _has_finished(config: Config, folder: RunFolder, checkpoint: Checkpoint) -> bool:
    summary = folder.summary()
    if summary.get("status") != "finished" or summary.get("step") != checkpoint.step:
        return False
    return summary["stop_reason"] != "max_steps" or checkpoint.step >= config.trainer.max_steps


def check_training(config: Config, layout: Layout, dataset: Dataset) -> nn.Module:
    model = outline(config.model, getattr(dataset, "vocab_size", None))
    groups = Groups(config.groups, model)
    groups.check_trainable(config.trainer.max_steps)
    matrices = muon_matrices(config.optimizer, model)
    build_optimizer(config, dict(model.named_parameters()), groups, matrices)
    check_stream(config, layout, model)
    check_artifacts(config, model)
    check_support(config, layout, model, build_task(config, dataset))
    if config.memory.lean and not isinstance(config.model, DragonConfig):
        raise UsageError("memory.lean is for Dragon's neurons. Use memory.recompute_every=1.")
    build_logger(config, RunFolder.of(config.run))
    sample_configs(config, dataset)
    return model


def check_source(config: Config, model: nn.Module, source: Stored, dataset: Dataset) -> None:
    check_weights(model, read_weights(source).shapes, source.path)
    changed = differences(result_keys(source.config), result_keys(config))
    unknown = {"model.n_layer"} if source.kind == "bdh" else set()
    lines = [
        line for key, line in changed.items() if key.startswith("model.") and key not in unknown
    ]
    if getattr(getattr(dataset, "tokenizer", None), "definition", None) != source.tokenizer:
        names = (getattr(each.data, "tokenizer", None) for each in (source.config, config))
        lines.append("data.tokenizer: {!r} -> {!r}".format(*names))
    log.info(f"Starting from the weights of {source.path}")
    if lines:
        log.info(f"This run differs from that one: {'; '.join(lines)}")


def _make_ready(
    config: Config, folder: RunFolder, spec: dict[str, Any], checkpoint: Checkpoint | None
) -> None:
    """Take the folder back to its checkpoint, so that each later step is recorded once."""
    run_id = folder.spec()["id"] if folder.holds_run() else secrets.token_hex(6)
    folder.describe(config, {"id": run_id, **spec})
    step = checkpoint.step if checkpoint else 0
    start = {"status": "running", "stop_reason": None, "step": step, "error": None}
    folder.update_summary(**{"last": {}, "best": {}} | folder.summary() | start)
    tidy(folder.checkpoints, checkpoint)
    recorded = step if checkpoint and not checkpoint.owes_validation else step - 1
    for file in (folder.metrics_file, folder.samples_file):
        keep_rows(file, recorded)
    root = Path(config.run.root)
    if folder.path.is_relative_to(root.resolve()) and folder.path != root.resolve():
        point(root / "latest", folder.path)


def _announce(
    config: Config,
    layout: Layout,
    folder: RunFolder,
    spec: dict[str, Any],
    checkpoint: Checkpoint | None,
) -> None:
    if layout.note:
        log.info(layout.note)
    ranks = f"{layout.world} process{'es' * (layout.world > 1)}"
    executor = f", {spec['kernel']['executor']} executor" if spec["kernel"]["executor"] else ""
    graph = ", captured" if spec["kernel"]["capture"] == "cuda_graph" else ""
    log.info(f"Run    {folder.path}")
    log.info(f"Model  {config.model.name}, {spec['model']['parameters']:,} parameters{executor}")
    if "train_tokens" in spec["data"]:
        sizes = "{train_tokens:,} tokens to train on, {val_tokens:,} to validate on"
        log.info(f"Data   {sizes.format(**spec['data'])}")
    if "train_crops" in spec["data"]:
        log.info(f"Data   {summarize_images(spec['data'])}")
    log.info(f"Layout {layout.name}, {ranks} on {layout.accelerator}, {layout.precision}{graph}")
    if spec["kernel"]["capture"] == "eager":
        log.warning(f"trainer.capture=true: {layout.accelerator} has no graphs; steps run eagerly.")
    if checkpoint:
        log.info(f"Continuing from step {checkpoint.step}")
