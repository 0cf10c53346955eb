"""Learning rate and weight decay as functions of the step. There is no state to save."""

import math

from dragon_exp.config.custom import CustomSchedule
from dragon_exp.config.schema import OptimizerConfig, ScheduleConfig
from dragon_exp.optim import config
from dragon_exp.optim.custom_schedule import custom_factor


def lr_factor(schedule: ScheduleConfig, step: int, peak: float = 1.0) -> float:
    """The fraction of the `peak` learning rate for the update after `step` completed ones."""
    if isinstance(schedule, CustomSchedule):
        return custom_factor(schedule, step, peak)
    assert schedule.total_steps is not None
    s, total, warmup = step + 1, schedule.total_steps, schedule.warmup_steps
    if warmup is None:
        warmup = min(math.ceil(total / 20), 375)
    if isinstance(schedule, config.NoamConfig):
        assert schedule.model_size is not None
        return float(schedule.model_size**-0.5 * min(s**-0.5, s * warmup**-1.5))
    if s <= warmup:
        return s / warmup
    since_warmup = s - warmup - 1
    match schedule:
        case config.CosineConfig(final_scale=final):
            return _between(1, final, (1 - math.cos(math.pi * _progress(s, warmup, total))) / 2)
        case config.LinearConfig(final_scale=final):
            return _between(1, final, _progress(s, warmup, total))
        case config.ExponentialConfig(gamma=gamma):
            return gamma**since_warmup
        case config.StepConfig(gamma=gamma, step_size=size):
            return gamma ** (since_warmup // size)
        case config.WsdConfig(final_scale=final, decay_fraction=fraction):
            return _between(1, final, _progress(s, total - fraction * (total - warmup), total))
        case config.CooldownConfig(final_scale=final, start=start):
            return _between(1, final, _progress(s, max(warmup, start or 0), total))
        case config.BitNetScheduleConfig():
            return _between(1, 2 / 3, _progress(s, max(warmup, total / 2), total))
    return 1.0


def weight_decay(optimizer: OptimizerConfig, total_steps: int, step: int) -> float:
    """Constant for the first half of the schedule, then linear to `weight_decay_final`."""
    if optimizer.weight_decay_final is None:
        return optimizer.weight_decay
    progress = _progress(step + 1, total_steps / 2, total_steps)
    return _between(optimizer.weight_decay, optimizer.weight_decay_final, progress)


def _progress(s: int, start: float, end: float) -> float:
    """How far `s` has come from `start` to `end`, from 0 to 1."""
    if s >= end:
        return 1.0
    return (s - start) / (end - start) if s > start else 0.0


def _between(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress
