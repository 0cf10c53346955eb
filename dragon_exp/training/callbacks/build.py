"""The callbacks of a run, in the order in which they must act."""

import pkgutil

from dragon_exp.config.schema import Config
from dragon_exp.runs.checkpoints import Checkpoint
from dragon_exp.training.callbacks.base import StepCallback
from dragon_exp.training.callbacks.checkpoints import Checkpoints
from dragon_exp.training.callbacks.freezing import Freezing
from dragon_exp.training.callbacks.pipeline_traffic import PipelineTraffic
from dragon_exp.training.callbacks.profile import Profile
from dragon_exp.training.callbacks.progress import ProgressReport
from dragon_exp.training.callbacks.throughput import Throughput
from dragon_exp.training.module import Experiment


def chosen_callbacks(config: Config) -> list[StepCallback]:
    """The task's own callbacks, and the built-in ones under `callbacks`."""
    callbacks = [pkgutil.resolve_name(path)() for path in config.task.callbacks]
    for name, node in config.callbacks.items():
        if node.implementation and node.is_active(config):
            callbacks.append(node.load()(name, node))
    return callbacks


def step_callbacks(
    module: Experiment, is_rank_zero: bool, resumed: Checkpoint | None, *more: StepCallback
) -> list[StepCallback]:
    config = module.config
    callbacks = [
        *([Freezing()] if any(group.freezes for group in config.groups.values()) else []),
        *([Profile(config.trainer.profile_steps)] if config.trainer.profile_steps else []),
        Throughput(module.clock),
        *([PipelineTraffic()] if config.parallel.is_pipeline else []),
        *more,
        ProgressReport(),
        Checkpoints(resumed),
        *chosen_callbacks(config),
    ]
    wanted = (each for each in callbacks if is_rank_zero or not each.rank_zero_only)
    return sorted(wanted, key=lambda callback: callback.order)
