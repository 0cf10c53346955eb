"""Settle what a config leaves open, so that the stored config alone repeats the run."""

import copy
from collections.abc import Container

from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.config.sections import WandbConfig
from dragon_exp.config.tags import differences, result_keys
from dragon_exp.data.config import SizedModel, TextConfig
from dragon_exp.errors import UsageError
from dragon_exp.optim.config import NoamConfig, ScheduleConfig
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.tasks.distill.config import DistillConfig, local_teacher
from dragon_exp.tasks.gdpo.config import PromptsConfig


def pin(config: Config, folder: RunFolder, stored: Config | None) -> Config:
    """A copy with absolute paths and explicit lengths. A continued run keeps what it had."""
    config = with_absolute_paths(config)
    run = config.run
    run.name = run.name or (stored.run.name if stored else folder.path.name)
    run.root = _absolute(run.root)
    run.dir = None if run.dir is None else str(folder.path)
    if run.init_from is not None:
        source = user_path(run.init_from, "run.init_from").resolve()
        # Given again, `init_from=outputs/latest` has come to mean this very run.
        is_itself = stored is not None and source.is_relative_to(folder.path)
        run.init_from = stored.run.init_from if stored and is_itself else str(source)
    if stored and config.trainer.precision == "auto":
        config.trainer.precision = stored.trainer.precision
    total = stored.schedule.total_steps if stored else config.trainer.max_steps
    _pin_schedule(config.schedule, total, config)
    for group in config.groups.values():
        if group.schedule is not None:
            _pin_schedule(group.schedule, config.schedule.total_steps, config)
    if isinstance(config.task, DistillConfig):
        from dragon_exp.tasks.distill.dataset import size_student  # imports torch

        size_student(config)
    return config


def with_absolute_paths(config: Config) -> Config:
    """A copy that names the same data from any folder."""
    config = copy.deepcopy(config)
    data, task = config.data, config.task
    for key in vars(data).keys() & {"path", "val_path", "cache_dir"}:
        setattr(data, key, getattr(data, key) and _absolute(getattr(data, key)))
    if isinstance(data, TextConfig | PromptsConfig) and _is_local(data.tokenizer, {"bytes"}):
        data.tokenizer = _absolute(data.tokenizer)
    if isinstance(data, TextConfig) and data.dataset and _is_local(data.dataset):
        data.dataset = _absolute(data.dataset)
    if isinstance(task, DistillConfig) and local_teacher(task.teacher):
        task.teacher = _absolute(task.teacher)
    return config


def as_member(config: Config, parent: RunFolder, name: str) -> Config:
    """A copy that runs in a subfolder of a sweep or a bundle, and in its W&B group."""
    config = copy.deepcopy(config)
    config.run.name, config.run.dir = name, str(parent.path / name)
    if isinstance(config.logger, WandbConfig):
        config.logger.group = config.logger.group or parent.path.name
    return config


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


def _pin_schedule(schedule: ScheduleConfig, total: int | None, config: Config) -> None:
    schedule.total_steps = schedule.total_steps or total
    if isinstance(schedule, NoamConfig) and isinstance(config.model, SizedModel):
        schedule.model_size = schedule.model_size or config.model.n_embd


def _is_local(name: str, built_in: Container[str] = ()) -> bool:
    """Whether a name that might be one on a hub is a path here."""
    return name not in built_in and user_path(name).exists()


def _absolute(path: str) -> str:
    return str(user_path(path).absolute())
