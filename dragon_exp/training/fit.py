"""What each rank does: config → data, module, strategy, callbacks → `Trainer.fit`."""

import logging
import warnings
from contextlib import ExitStack
from functools import partial

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from dragon_exp import startup_gc
from dragon_exp.checkpoint.tensors import read_weights
from dragon_exp.data.build import build_dataset
from dragon_exp.data.contracts import Dataset
from dragon_exp.errors import RunError, UsageError
from dragon_exp.hardware.heap import keep_freed_memory
from dragon_exp.lightning_internals import leave_signals_alone, pass_only_the_batch
from dragon_exp.models.build import Values, start_model
from dragon_exp.models.contracts import Keyed, Tunable
from dragon_exp.optim.groups import Groups
from dragon_exp.parallel.base import Strategy, build_strategy
from dragon_exp.parallel.ranks import Ranks
from dragon_exp.runs.console import logging_to, silenced
from dragon_exp.runs.folder import wait_for_file
from dragon_exp.runs.job import Job
from dragon_exp.runs.stored import StoredModel
from dragon_exp.signals import Signals
from dragon_exp.step.batches import Batches
from dragon_exp.step.capture import uses_program
from dragon_exp.step.objective import Objective, build_task
from dragon_exp.training.autotune import allocating_weights, within_memory
from dragon_exp.training.callbacks.build import custom_callbacks, step_callbacks
from dragon_exp.training.callbacks.checkpoints import restore
from dragon_exp.training.callbacks.loop_control import LoopControl
from dragon_exp.training.callbacks.metrics_file import MetricsFile
from dragon_exp.training.loggers.base import LogSteps, RunLogger, build_logger
from dragon_exp.training.module import Experiment


def fit(job: Job, ranks: Ranks, signals: Signals) -> None:
    """Train until the run ends or stops. Rank 0 writes the folder and talks to W&B."""
    startup_gc.started()
    leads = ranks.rank == 0
    logger = build_logger(job.config, job.folder) if leads else None
    with ExitStack() as stack:
        stack.enter_context(logging_to(job.folder.log_file) if leads else silenced())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="lightning")  # advice on loops that are not ours
        stack.enter_context(torch.enable_grad())
        summary = {"status": "failed"}
        try:
            if logger:
                logger.open()
            _fit(job, ranks, signals, logger)
            if leads:
                summary = job.folder.summary()
        finally:
            if logger:
                logger.close(summary)


def _fit(job: Job, ranks: Ranks, signals: Signals, logger: RunLogger | None) -> None:
    config, layout = job.config, job.layout
    if layout.accelerator == "cpu":
        keep_freed_memory()
    dataset = _shared_dataset(job, ranks)
    theirs = custom_callbacks(config)
    captures = uses_program(config, layout, theirs)
    build = partial(assemble, dataset, job.weights)
    with within_memory(job, ranks, build, captures) as tuned:
        strategy = build_strategy(config, tuned, ranks)
        batches = build(strategy)
        module = Experiment(job, strategy.objective, strategy.groups, batches, captures)
        _train(job, module, strategy, theirs, signals, logger)


def _shared_dataset(job: Job, ranks: Ranks) -> Dataset:
    """The data, once every rank has found what rank 0 did. Otherwise all fail together."""
    problem = None
    needed = [job.folder.config_file, *([job.checkpoint.path] if job.checkpoint else [])]
    if missing := next((path for path in needed if not wait_for_file(path)), None):
        problem = f"does not find {missing}. Put run.dir on a disk that all nodes share."
    else:
        try:
            dataset = build_dataset(job.config, job.weights)
            if dataset.fingerprint != job.fingerprint:
                problem = "finds other data than rank 0. Every node needs the same files."
        except UsageError as error:
            problem = f"cannot read the data: {error}"
    ranks.wait_for_all()  # a node with a cache of its own tokenizes again
    for rank, found in enumerate(ranks.all_gather(problem)):
        if found:
            raise RunError(f"Rank {rank} {found}")
    return dataset


def assemble(dataset: Dataset, source: StoredModel | None, strategy: Strategy) -> Batches:
    """Give a strategy a new model and task. Probes of memory get theirs likewise."""
    config, vocab_size = strategy.config, getattr(dataset, "vocab_size", None)
    stored = read_weights(source, config.model) if source else None
    with allocating_weights(strategy):
        return attach_model(
            strategy, dataset, *start_model(config.model, vocab_size, config.seed, stored)
        )


def attach_model(
    strategy: Strategy, dataset: Dataset, model: nn.Module, values: Values | None = None
) -> Batches:
    """Give a strategy this model, and a new task. `values` are for a model on meta."""
    config, layout = strategy.config, strategy.layout
    if isinstance(model, Tunable):
        model.prepare_for_run(config.memory.lean, strategy.root_device)
    groups, task = Groups(config.groups, model.train()), build_task(config, dataset)
    device = strategy.root_device
    objective = Objective(model, task, device, layout.precision, config.trainer.compile)
    strategy.prepare(objective, groups, values)
    keyed = isinstance(model, Keyed) and getattr(config.model, "dropout", True) != 0
    sizes = (config.data.batch_size, layout.micro_batch_size)
    return Batches(dataset, config.seed, *sizes, strategy.data_rank, layout.data, keyed)


def _train(
    job: Job,
    module: Experiment,
    strategy: Strategy,
    theirs: list[Callback],
    signals: Signals,
    logger: RunLogger | None,
) -> None:
    ranks = strategy.ranks
    record = MetricsFile(job.folder) if ranks.rank == 0 else None
    writers = filter(None, [record, LogSteps(logger) if logger else None])
    ours = step_callbacks(module, ranks.rank == 0, *writers)
    callbacks = [*theirs, *ours, LoopControl(ours, signals, job.deadline)]
    if job.checkpoint:
        restore(job.checkpoint, module, strategy, callbacks)
        ranks.wait_for_all()  # one node's disk may be slower

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    trainer = Trainer(
        strategy=strategy,
        accelerator=job.layout.accelerator,
        devices=1,
        callbacks=callbacks,
        logger=logger or False,
        default_root_dir=job.folder.path,
        max_epochs=1,
        val_check_interval=1,
        check_val_every_n_epoch=None,
        inference_mode=False,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )
    rank_zero_only.rank = ranks.rank  # type: ignore[attr-defined]
    leave_signals_alone(trainer)
    pass_only_the_batch(trainer)
    trainer.fit(module)

    assert module.stop is not None
    held = ranks.gather(strategy.held_bytes())
    if record:
        record.summarize(status=module.stop.status, stop_reason=module.stop.reason, rank_bytes=held)
