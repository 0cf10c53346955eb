"""What each rank does: config → data, module, strategy, callbacks → `Trainer.fit`."""

import logging
import pkgutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from dragon_exp import startup_gc
from dragon_exp.checkpoint.vocabulary import starting_weights
from dragon_exp.data.build import build_dataset
from dragon_exp.data.contracts import Dataset, EndsWithRun
from dragon_exp.data.custom import prepare_node
from dragon_exp.data.datamodule import already_prepared
from dragon_exp.data.reading.report import repeating
from dragon_exp.data.workers import worker_count
from dragon_exp.errors import RunError, UsageError
from dragon_exp.hardware.devices import autocast
from dragon_exp.hardware.heap import keep_freed_memory
from dragon_exp.lightning_internals import leave_signals_alone, pass_only_the_batch
from dragon_exp.models.build import Values, start_model
from dragon_exp.models.contracts import Keyed, Precompiling, Tunable
from dragon_exp.optim.groups import Groups
from dragon_exp.parallel.base import Strategy, build_strategy
from dragon_exp.parallel.ranks import Ranks
from dragon_exp.runs.console import including, logging_to, silenced
from dragon_exp.runs.folder import wait_for_file
from dragon_exp.runs.job import Job
from dragon_exp.runs.stored import StoredModel
from dragon_exp.signals import Signals
from dragon_exp.step.batches import Batches
from dragon_exp.step.capture import uses_program
from dragon_exp.step.compiling import compiles_layers
from dragon_exp.step.objective import Objective, adopt_model, build_task
from dragon_exp.training.autotune import allocating_weights, within_memory
from dragon_exp.training.callbacks.build import step_callbacks
from dragon_exp.training.callbacks.custom import custom_callbacks
from dragon_exp.training.callbacks.loop_control import LoopControl
from dragon_exp.training.callbacks.metrics_file import MetricsFile
from dragon_exp.training.loggers.base import LogSteps, RunLogger, build_logger
from dragon_exp.training.module import Experiment


def fit(job: Job, ranks: Ranks, signals: Signals) -> None:
    """Train until the run ends or stops. Only rank 0 writes the folder and has a logger."""
    startup_gc.started()
    config, is_rank_zero = job.config, ranks.rank == 0
    with _reporting(job, is_rank_zero) as logger, torch.enable_grad(), ExitStack() as stack:
        if job.layout.accelerator == "cpu":
            keep_freed_memory()
        dataset = _build_same_dataset(job, ranks)
        if isinstance(dataset, EndsWithRun):
            stack.push(lambda _, error, __: dataset.end_run(error))
        custom = custom_callbacks(config)
        captures = uses_program(config, job.layout, custom)
        attach = partial(attach_new_model, dataset, job.weights, resuming=bool(job.checkpoint))
        with within_memory(job, ranks, attach, captures) as layout:
            strategy = build_strategy(config, layout, ranks)
            batches, kind = attach(strategy), pkgutil.resolve_name(config.task.experiment)
            _compile_kernels(strategy)
            custom = kind.add_callbacks(strategy, custom)
            module: Experiment = kind(job, strategy, batches, captures, custom)
            metrics = MetricsFile(job.folder) if is_rank_zero else None
            writers = filter(None, [metrics, LogSteps(logger) if logger else None])
            builtin = step_callbacks(module, is_rank_zero, job.checkpoint, *writers)
            callbacks = [*custom, *builtin, LoopControl(builtin, signals, job.deadline)]
            with closing(module.reader):
                _build_trainer(module, strategy, callbacks, logger).fit(module)
            assert module.stop is not None
            held, (status, reason) = ranks.gather(strategy.held_bytes()), module.stop
            if metrics:
                metrics.summarize(status=status, stop_reason=reason, rank_bytes=held)


@contextmanager
def _reporting(job: Job, is_rank_zero: bool) -> Iterator[RunLogger | None]:
    """Open train.log and the logger on rank 0, and silence the other ranks."""
    logger = build_logger(job.config, job.folder) if is_rank_zero else None
    console = logging_to(job.folder.log_file) if is_rank_zero else silenced()
    with console, including("lightning.pytorch.callbacks"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # its advice does not fit our loop
        if logger is None:
            yield None
            return
        summary = {"status": "failed"}
        try:
            logger.open()
            yield logger
            summary = job.folder.summary()
        finally:
            logger.close(summary)


def _compile_kernels(strategy: Strategy) -> None:
    model, layout, device = strategy.objective.model, strategy.layout, strategy.root_device
    if isinstance(model, Precompiling) and (length := strategy.config.data.seq_len):
        with autocast(device, layout.precision):
            model.compile_kernels(layout.micro_batch_size, length, device)


def _build_same_dataset(job: Job, ranks: Ranks) -> Dataset:
    """Build the dataset. All ranks fail together if one lacks rank 0's folder or data."""
    if ranks.rank and ranks.local_rank == 0:
        prepare_node(job.config)
    ranks.wait_for_all()
    problem = None
    needed = [job.folder.config_file, *([job.checkpoint.path] if job.checkpoint else [])]
    if missing := next((path for path in needed if not wait_for_file(path)), None):
        problem = f"does not find {missing}. Put run.dir on a disk that all nodes share."
    else:
        try:
            with repeating(), already_prepared(ranks.world > 1):  # the launch has opened it once
                dataset = build_dataset(job.config, job.weights)
            if dataset.fingerprint != job.fingerprint:
                problem = (
                    "finds other data than rank 0. Every node needs the same files, and none of "
                    "them may change during a launch, as a log under data.path would."
                )
        except UsageError as error:
            problem = f"cannot read the data: {error}"
    ranks.wait_for_all()  # a node with a cache of its own tokenizes again
    for rank, found in enumerate(ranks.all_gather(problem)):
        if found:
            raise RunError(f"Rank {rank} {found}")
    return dataset


def attach_new_model(
    dataset: Dataset, source: StoredModel | None, strategy: Strategy, resuming: bool = False
) -> Batches:
    """Build the model, from `source`'s weights if given, and attach it to `strategy`."""
    config, vocab_size = strategy.config, getattr(dataset, "vocab_size", None)
    stored = starting_weights(source, config, dataset, resuming) if source else None
    with allocating_weights(strategy):
        return attach_model(
            strategy, dataset, *start_model(config.model, vocab_size, config.seed, stored)
        )


def attach_model(
    strategy: Strategy, dataset: Dataset, model: nn.Module, values: Values | None = None
) -> Batches:
    """Give `strategy` the model and a new task. `values` fill a model on the meta device."""
    config, layout, device = strategy.config, strategy.layout, strategy.root_device
    if isinstance(model, Tunable):
        model.prepare_for_run(config.memory.lean, device)
    if not config.task.calls_hooks:  # as in Lightning, a module keeps the modes that it has set
        model.train()
    adopt_model(config, model, dataset, device)
    groups, task = Groups(config.groups, model), build_task(config, dataset)
    objective = Objective(model, task, device, layout.precision, config.trainer.compile is True)
    if compiles_layers(config, layout):
        objective.compile_layers()
    strategy.prepare(objective, groups, values)
    keyed = isinstance(model, Keyed) and getattr(config.model, "dropout", True) != 0
    sizes = (config.data.batch_size, layout.micro_batch_size)
    workers = worker_count(config.data, dataset)
    return Batches(dataset, config.seed, *sizes, strategy.data_rank, layout.data, keyed, workers)


class RunTrainer(Trainer):
    """Tells callbacks the run's length. The loop has no limit of steps: `LoopControl` ends it."""

    @property
    def max_steps(self) -> int:
        return cast(Strategy, self.strategy).config.trainer.max_steps

    estimated_stepping_batches = max_steps

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if (parallel := cast(Strategy, self.strategy).config.parallel).shards_weights:
            raise RunError(
                f"A callback calls trainer.save_checkpoint, which under parallel={parallel.name} "
                "would save only rank 0's part of the model. Use the checkpoint.* keys."
            )
        super().save_checkpoint(*args, **kwargs)


def _build_trainer(
    module: Experiment, strategy: Strategy, callbacks: list[Callback], logger: RunLogger | None
) -> Trainer:
    config = module.config
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    loggers: list[Logger] = []
    if config.logger.implementation:  # as in Lightning, callbacks find a logger on every rank
        loggers = [logger.for_callbacks if logger else DummyLogger()]
    trainer = RunTrainer(
        strategy=strategy,
        accelerator=strategy.layout.accelerator,
        devices=1,
        callbacks=callbacks,
        logger=loggers,
        log_every_n_steps=config.trainer.log_every,
        default_root_dir=module.folder.path,
        max_epochs=module.epochs.at(config.trainer.max_steps - 1) + 1,
        reload_dataloaders_every_n_epochs=1,  # epochs may differ in length
        val_check_interval=1,
        check_val_every_n_epoch=None,
        inference_mode=False,
        use_distributed_sampler=False,
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )
    rank_zero_only.rank = strategy.global_rank  # type: ignore[attr-defined]
    leave_signals_alone(trainer)
    pass_only_the_batch(trainer)
    return trainer
