"""Everything that can be refused is refused here, before a run's folder exists."""

import importlib.util

from torch import nn

from dragon_exp.checkpoint.tensors import read_weights
from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import differences, result_keys
from dragon_exp.data.contracts import ChecksSources, Dataset
from dragon_exp.errors import UsageError
from dragon_exp.launch.compose_config import find_source
from dragon_exp.models.build import check_weights, meta_model
from dragon_exp.models.dragon import bdh
from dragon_exp.optim.build import build_optimizer, muon_matrices
from dragon_exp.optim.groups import Groups
from dragon_exp.runs.checkpoints import Checkpoint, newest_whole
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import StoredModel
from dragon_exp.step.contracts import ChecksModel
from dragon_exp.step.objective import build_task
from dragon_exp.training.callbacks.build import chosen_callbacks
from dragon_exp.training.loggers.base import build_logger


def check_mode(config: Config, folder: RunFolder, stored: Config | None) -> None:
    folder.check_usable(config.task.files)
    if config.run.mode == "fresh" and stored:
        raise UsageError(
            f"run.mode=fresh, but {folder.path} holds a run. Remove it, or choose another run.name."
        )
    if config.run.mode == "resume" and not (stored and any(folder.checkpoints.glob("step-*"))):
        raise UsageError(
            f"run.mode=resume, but {folder.path} has no checkpoint. Name the run with run.name or "
            "run.dir, or use run.mode=auto."
        )


def find_start(config: Config, folder: RunFolder) -> tuple[Checkpoint | None, StoredModel | None]:
    """The checkpoint to continue from, and the weights to start with: its, or run.init_from's."""
    if checkpoint := newest_whole(folder.checkpoints):
        return checkpoint, StoredModel.of(checkpoint)
    return None, None if config.run.init_from is None else find_source(config)


def has_other_data(folder: RunFolder, dataset: Dataset) -> bool:
    """Than the run that the folder holds."""
    return bool(folder.spec()["data"]["fingerprint"] != dataset.fingerprint)


def check_launch(
    config: Config, layout: Layout, dataset: Dataset, source: StoredModel | None
) -> nn.Module:
    """The model's outline, if the run can start here, from the weights of `source` if any."""
    if config.parallel.uses_deepspeed and importlib.util.find_spec("deepspeed") is None:
        raise UsageError(
            f"parallel={layout.name} needs DeepSpeed, which is not installed. "
            "Use parallel=fsdp or ddp."
        )
    model = check_training(config, layout, dataset)
    if isinstance(dataset, ChecksSources):
        dataset.check_sources()
    if source:
        _check_source(config, model, source, dataset)
    return model


def check_training(config: Config, layout: Layout, dataset: Dataset) -> nn.Module:
    """The checks that hold on any machine, so also in a plan."""
    model = meta_model(config.model, getattr(dataset, "vocab_size", None))
    groups = Groups(config.groups, model)
    groups.check_trainable(config.trainer.max_steps)
    matrices = muon_matrices(config.optimizer, model)
    build_optimizer(config, dict(model.named_parameters()), groups, matrices)
    task = build_task(config, dataset)
    if isinstance(task, ChecksModel):
        task.check_model(model, layout)
    for callback in chosen_callbacks(config):
        callback.check_before_launch(model, dataset)
    config.parallel.load().check_support(config, layout, model, task)
    if config.memory.lean and not config.model.has_neurons:
        raise UsageError("memory.lean is for Dragon's neurons. Use memory.recompute_every=1.")
    build_logger(config, RunFolder.of(config.run))
    return model


def _check_source(config: Config, model: nn.Module, source: StoredModel, dataset: Dataset) -> None:
    check_weights(model, read_weights(source).shapes, source.path)
    changed = differences(result_keys(source.config), result_keys(config))
    unknown = {"model.n_layer", "model.dropout"} if source.kind == "bdh" else set()
    lines = [
        line for key, line in changed.items() if key.startswith("model.") and key not in unknown
    ]
    if getattr(getattr(dataset, "tokenizer", None), "definition", None) != source.tokenizer:
        names = (each.data.tokenizer for each in (source.config, config))
        lines.append("data.tokenizer: {!r} -> {!r}".format(*names))
    log.info(f"Starting from the weights of {source.path}")
    if source.kind == "bdh" and (dropout := getattr(config.model, "dropout", None)) is not None:
        log.info(
            f"That file records no dropout. This run has model.dropout={dropout}; "
            f"the authors' default is {bdh.DROPOUT}."
        )
    if lines:
        log.info(f"This run differs from that one: {'; '.join(lines)}")


def check_continuation(config: Config, stored: Config, folder: RunFolder) -> None:
    """Refuse to continue a run as another experiment."""
    changed = differences(result_keys(stored), result_keys(config))
    is_extended = config.trainer.max_steps > stored.trainer.max_steps
    if is_extended:
        del changed["trainer.max_steps"]
    if changed:
        raise UsageError(
            f"{folder.path} holds a run with other settings ({'; '.join(changed.values())}). "
            "Give the same ones to continue it, or choose another run.name. To start from its "
            "weights, use run.init_from."
        )
    if is_extended:
        log.info(
            f"trainer.max_steps is raised from {stored.trainer.max_steps} to "
            f"{config.trainer.max_steps}; schedule.total_steps stays {config.schedule.total_steps}."
        )
