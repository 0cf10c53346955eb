"""The checks that need the run's folder, its data or its model. None of them writes the folder."""

import importlib.util

import torch
from torch import nn

from dragon_exp.checkpoint.vocabulary import added_tokens, starting_weights
from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import conflicts, differences, result_keys
from dragon_exp.data.contracts import ChecksSources, Dataset
from dragon_exp.data.datamodule import overrides
from dragon_exp.errors import UsageError
from dragon_exp.launch.fork import check_fork
from dragon_exp.launch.starting_weights import find_start
from dragon_exp.models.build import check_weights, meta_model
from dragon_exp.models.contracts import Tunable, conventions_of, require_isolating
from dragon_exp.models.dragon import bdh
from dragon_exp.optim.build import build_optimizer, check_settings, muon_matrices
from dragon_exp.optim.groups import Groups
from dragon_exp.runs.checkpoints import Checkpoint, has_saved, list_checkpoints
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import StoredModel
from dragon_exp.step.contracts import ChecksModel
from dragon_exp.step.objective import adopt_model, build_task
from dragon_exp.training.callbacks.build import chosen_callbacks
from dragon_exp.training.callbacks.custom import custom_callbacks
from dragon_exp.training.loggers.base import build_logger


def check_folder(
    config: Config, folder: RunFolder, stored: Config | None
) -> tuple[Checkpoint | None, StoredModel | None]:
    """Refuse a folder that this run can neither start nor continue in. Then `find_start`."""
    check_mode(config, folder, stored)
    if stored:
        _check_same_settings(config, stored, folder)
    _check_checkpoints_remain(folder)
    checkpoint, weights = find_start(config, folder)
    if checkpoint and weights and not stored:  # config.yaml is lost, but the checkpoint has a copy
        _check_same_settings(config, weights.config, folder)
    return checkpoint, weights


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


def _check_same_settings(config: Config, stored: Config, folder: RunFolder) -> None:
    if changed := conflicts(stored, config):
        raise UsageError(
            f"{folder.path} holds a run with other settings ({'; '.join(changed.values())}). "
            "Give the same ones to continue it, or choose another run.name. To start from its "
            "weights, use run.init_from."
        )
    if config.trainer.max_steps > stored.trainer.max_steps:
        log.info(
            f"trainer.max_steps is raised from {stored.trainer.max_steps} to "
            f"{config.trainer.max_steps}; schedule.total_steps stays {config.schedule.total_steps}."
        )


def _check_checkpoints_remain(folder: RunFolder) -> None:
    """Refuse a run whose checkpoints were deleted: repeating its steps would erase its metrics."""
    checkpoints, summary = list_checkpoints(folder.checkpoints), folder.summary()
    step = summary.get("step")
    if not checkpoints and has_saved(folder):
        lost = "its checkpoints were removed"
    elif summary.get("status") == "finished" and checkpoints[-1].named_step != step:
        lost = "its last checkpoint was removed"
    else:
        return
    raise UsageError(
        f"{folder.path} holds a run that reached step {step}, but {lost}. "
        "Training there again would erase its metrics. Choose another run.name, or remove the "
        "whole folder."
    )


def has_other_data(folder: RunFolder, dataset: Dataset) -> bool:
    """Whether the run in `folder` was trained on other data than `dataset`."""
    return bool(folder.spec()["data"]["fingerprint"] != dataset.fingerprint)


def check_launch(
    config: Config, layout: Layout, dataset: Dataset, source: StoredModel | None
) -> nn.Module:
    """Check that the run can start on this machine, from `source`'s weights. Returns the model."""
    if config.parallel.uses_deepspeed and importlib.util.find_spec("deepspeed") is None:
        raise UsageError(
            f"parallel={layout.name} needs DeepSpeed, which is not installed. "
            "Use parallel=fsdp or ddp."
        )
    model = check_training(config, layout, dataset)
    if isinstance(dataset, ChecksSources):
        dataset.check_sources()
    if source and config.run.fork_from is not None:
        changes = "; ".join(check_fork(config, source, dataset)) or "nothing changed"
        log.info(f"Forking {source.path}, with {changes}")
    elif source:
        check_weights(model, starting_weights(source, config, dataset).shapes, source.path)
        _log_source(config, source, dataset)
    return model


def check_training(config: Config, layout: Layout, dataset: Dataset) -> nn.Module:
    """Build each part once, so that it can refuse. `plan` runs these checks too.

    Returns the model, on the meta device where that is possible.
    """
    model = meta_model(config.model, getattr(dataset, "vocab_size", None))
    adopt_model(config, model, dataset, torch.device("cpu"))
    _warn_of_uncalled_methods(config, model)
    conventions_of(model).check_length(config.data.seq_len or 0, "data.seq_len")
    groups = Groups(config.groups, model)
    groups.check_trainable(config.trainer.max_steps)
    matrices = muon_matrices(config.optimizer, model)
    optimizer = build_optimizer(config, dict(model.named_parameters()), groups, matrices)
    check_settings(config, optimizer)
    task = build_task(config, dataset)
    if isinstance(task, ChecksModel):
        task.check_model(model, layout)
    check_isolation(config, model)
    custom_callbacks(config)
    for callback in chosen_callbacks(config):
        callback.check_before_launch(model, dataset)
    config.parallel.load().check_support(config, layout, model, task)
    if config.memory.lean and not isinstance(model, Tunable):
        raise UsageError("memory.lean is for Dragon's neurons. Use memory.recompute_every=1.")
    build_logger(config, RunFolder.of(config.run))
    return model


def _warn_of_uncalled_methods(config: Config, model: nn.Module) -> None:
    for group, method in (("task", "training_step"), ("optimizer", "configure_optimizers")):
        node = getattr(config, group)
        if overrides(model, method) and not node.adopts_model:
            log.warning(
                f"{type(model).__name__} has {method}, which {group}={node.name} does not call. "
                f"To use it, give {group}=module."
            )


def check_isolation(config: Config, model: nn.Module) -> None:
    if getattr(config.data, "isolate_documents", False):
        is_staged = config.parallel.is_pipeline or config.memory.recompute_every
        method = "advance" if config.task.carries_state else "stages" if is_staged else "forward"
        require_isolating(model, *[method] * hasattr(model, method))


def _log_source(config: Config, source: StoredModel, dataset: Dataset) -> None:
    """Say where the weights come from, and how this run's model and tokenizer differ."""
    changed = differences(result_keys(source.config), result_keys(config))
    unknown = {"model.n_layer", "model.dropout"} if source.kind == "bdh" else set()
    lines = [
        line for key, line in changed.items() if key.startswith("model.") and key not in unknown
    ]
    if added := added_tokens(dataset):
        lines.append(f"data.chat_template adds {added} special token{'s' * (added > 1)}")
    elif getattr(getattr(dataset, "tokenizer", None), "definition", None) != source.tokenizer:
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
