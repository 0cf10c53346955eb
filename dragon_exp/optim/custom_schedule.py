"""`schedule=custom`: a user's function of the step, or a torch `LRScheduler`."""

import inspect
import math
import weakref
from array import array
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from dragon_exp.config.custom import CustomSchedule
from dragon_exp.config.instantiate import instantiate, load_target
from dragon_exp.errors import UsageError

Factor = Callable[[int], Any]
_built: dict[tuple[int, float], Factor] = {}  # by the config node's id, and the peak rate


def custom_factor(node: CustomSchedule, step: int, peak: float) -> float:
    key = (id(node), peak)
    if key not in _built:
        _built[key] = _build(node, peak)
        weakref.finalize(node, _built.pop, key)
    try:
        factor = _built[key](step)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"The schedule {node._target_} fails at step {step}: {error}") from None
    if isinstance(factor, torch.Tensor) and not factor.ndim:
        factor = factor.item()
    if not isinstance(factor, Real) or not 0 <= float(factor) < math.inf:
        raise UsageError(
            f"The schedule {node._target_} gives {factor!r} at step {step}. It must give a factor "
            "on optimizer.lr: a finite number, at least 0."
        )
    return float(factor)


def _build(node: CustomSchedule, peak: float) -> Factor:
    """A target with a parameter `warmup_steps` does its own warm-up."""
    target, keys = load_target(node, "schedule")
    if not callable(target):
        raise UsageError(f"The schedule {node._target_} is neither a function nor a class.")
    if isinstance(target, type) and issubclass(target, ReduceLROnPlateau):
        raise UsageError(
            "ReduceLROnPlateau follows a metric, and a schedule is a function of the step. Return "
            "it from a LightningModule's configure_optimizers, and use optimizer=module."
        )
    names = inspect.signature(target).parameters
    lengths = {"total_steps": node.total_steps, "warmup_steps": node.warmup_steps}
    factor: Factor
    if "optimizer" in names or (isinstance(target, type) and issubclass(target, LRScheduler)):
        factor = _Replay(node, peak, lengths)
    elif isinstance(target, type):
        factor = instantiate(node, "schedule", **lengths)
    else:
        factor = partial(target, **{k: x for k, x in lengths.items() if k in names}, **keys)
    warmup = 1 if "warmup_steps" in names else max(1, node.warmup_steps)
    return lambda step: factor(step) if step >= warmup - 1 else factor(step) * (step + 1) / warmup


class _OnlyRate(Optimizer):
    def step(self, closure: Any = None) -> Any:
        """There is nothing to update."""


class _Replay:
    """Steps a scheduler on an optimizer without weights, and keeps the rate of each step."""

    def __init__(self, node: CustomSchedule, peak: float, lengths: dict[str, Any]) -> None:
        self.peak = peak or 1.0
        self.optimizer = _OnlyRate([{"params": []}], {"lr": self.peak})
        try:
            self.scheduler = instantiate(node, "schedule", self.optimizer, **lengths)
        except ValueError as error:
            advice = " Set +schedule.cycle_momentum=false." * ("cycle_momentum" in str(error))
            raise UsageError(
                f"Cannot build the schedule {node._target_}: {error}.{advice}"
            ) from None
        self.rates = array("d", [self.optimizer.param_groups[0]["lr"]])

    def __call__(self, step: int) -> float:
        while len(self.rates) <= step:
            self.optimizer.step()  # or the scheduler would warn
            self.scheduler.step()
            self.rates.append(self.optimizer.param_groups[0]["lr"])
        return self.rates[step] / self.peak
