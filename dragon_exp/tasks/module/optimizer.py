"""`optimizer=module`: the optimizer and the schedulers of `configure_optimizers`."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn
from torch.optim import Optimizer

from dragon_exp.config.schema import Config
from dragon_exp.errors import RunError, UsageError, suggest
from dragon_exp.lightning_internals import read_optimizers
from dragon_exp.optim.optimizers import Group
from dragon_exp.training.epochs import Epochs


def configured(model: Any) -> tuple[Optimizer, list[LRSchedulerConfig]]:
    """Call `configure_optimizers`, and refuse what a run cannot step."""
    source = f"The configure_optimizers of {type(model).__name__}"
    try:
        optimizers, schedulers = read_optimizers(model.configure_optimizers())
    except MisconfigurationException as error:
        raise UsageError(f"{source} does not fit Lightning: {error}") from None
    if len(optimizers) != 1:
        raise UsageError(
            f"{source} returns {len(optimizers)} optimizers, and a run steps one. Give one "
            "optimizer several parameter groups."
        )
    [optimizer], own = optimizers, set(map(id, model.parameters()))
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(
            f"{type(optimizer).__name__} needs a closure, to run a step's passes several times. "
            "Use another optimizer."
        )
    for group in optimizer.param_groups:
        if not own.issuperset(map(id, group["params"])):
            raise UsageError(
                f"{source} trains a tensor that checkpoints would not hold. Make it an "
                "nn.Parameter of the module."
            )
        if group.get("lr") is None:
            raise UsageError(f"{source} sets no learning rate. Give the optimizer an lr.")
    for each in schedulers:
        if each.reduce_on_plateau and each.interval == "step":
            raise UsageError(f"{source} follows {each.monitor} by step. Use the interval 'epoch'.")
    return optimizer, schedulers


def build_module_optimizer(config: Config, groups: list[Group], model: nn.Module) -> Optimizer:
    """The module's optimizer, with each of its parameter groups cut along the run's `groups`."""
    optimizer, schedulers = configured(model)
    bases, optimizer.param_groups = optimizer.param_groups, []
    for index, base in enumerate(bases):
        members = set(map(id, base["params"]))
        for group in groups:
            if named := [(name, p) for name, p in group["params"] if id(p) in members]:
                optimizer.param_groups.append(_part_of(base, index, group["group"], named))
    for name, group_config in config.groups.items():
        if group_config.weight_decay and "weight_decay" not in optimizer.defaults:
            kind = type(optimizer).__name__
            raise UsageError(f"{kind} has no weight_decay. Remove groups.{name}.weight_decay.")
    epochs: Any = model.trainer.epochs  # type: ignore[union-attr]
    if epochs is None and any(each.interval == "epoch" for each in schedulers):
        raise UsageError(
            "configure_optimizers steps a scheduler each epoch, and the data has no training_rows. "
            "Give it that attribute, or use the interval 'step'."
        )
    vars(optimizer)["own_schedule"] = Schedulers(optimizer, bases, schedulers, epochs)
    return optimizer


def _part_of(base: Group, index: int, owner: str | None, named: list[Any]) -> Group:
    names, parameters = map(list, zip(*named, strict=True))
    part = base | {"params": parameters, "param_names": names, "group": owner, "base": base}
    if owner is not None:
        part["name"] = f"{base.get('name', f'pg{index + 1}')}/{owner}"
    return part


class Schedulers:
    """Steps the module's schedulers as Lightning does, on the module's own parameter groups.

    A resumed run steps them again from 0. So the only state is what ReduceLROnPlateau has seen.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        bases: list[Group],
        configs: list[LRSchedulerConfig],
        epochs: Epochs | None,
    ) -> None:
        self.optimizer, self.bases, self.configs, self.epochs = optimizer, bases, configs, epochs
        self.observed: dict[int, dict[str, float]] = {}  # by step, the monitored metrics
        self._step, self._has_observed = 0, False

    def advance_to(self, step: int) -> None:
        if not self.configs:
            return
        with self._on_bases():
            self._step_plateaus()
            while self._step < step:
                self._step, self._has_observed = self._step + 1, False
                for each in self._due(self._step, plateaus=False):
                    self._step_scheduler(each)
                self._step_plateaus()

    def monitors(self, step: int) -> bool:
        return bool(self._due(step, plateaus=True))

    def observe(self, step: int, metrics: Mapping[str, Any]) -> None:
        for each in self._due(step, plateaus=True):
            name = str(each.monitor)
            if name in metrics:
                self.observed.setdefault(step, {})[name] = float(metrics[name])
            elif each.strict:
                raise RunError(
                    f"The scheduler monitors {name}, which is not logged.{suggest(name, metrics)} "
                    f"The metrics: {', '.join(metrics)}."
                )

    def _due(self, step: int, plateaus: bool) -> list[LRSchedulerConfig]:
        """The schedulers that follow the update that made `step`."""
        counts = {"step": step, "epoch": 0}  # Lightning counts steps from the epoch's start
        if self.epochs and step:
            epoch = self.epochs.at(step - 1)
            counts["step"] -= self.epochs.steps(epoch).start
            counts["epoch"] = (epoch + 1) * (self.epochs.at(step) > epoch)
        kind = (each for each in self.configs if each.reduce_on_plateau == plateaus)
        return [x for x in kind if counts[x.interval] and counts[x.interval] % x.frequency == 0]

    def _step_plateaus(self) -> None:
        if self._step in self.observed and not self._has_observed:
            self._has_observed, seen = True, self.observed[self._step]
            for each in self._due(self._step, plateaus=True):
                if each.monitor in seen:
                    self._step_scheduler(each, seen[each.monitor])

    def _step_scheduler(self, config: LRSchedulerConfig, *metric: Any) -> None:
        try:
            config.scheduler.step(*metric)
        except ValueError as error:
            kind = type(config.scheduler).__name__
            raise UsageError(
                f"{kind} fails at step {self._step}: {error}. Take its length from "
                "self.trainer.estimated_stepping_batches, which is schedule.total_steps."
            ) from None

    @contextmanager
    def _on_bases(self) -> Iterator[None]:
        """Show the schedulers the module's groups. Then pass on their changes, such as `betas`."""
        parts, before = self.optimizer.param_groups, {id(x): dict(x) for x in self.bases}
        self.optimizer.param_groups = self.bases
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*`optimizer.step\\(\\)`")  # of a replay
                yield
        finally:
            self.optimizer.param_groups = parts
        for part in parts:
            old = before[id(part["base"])]
            part.update({k: x for k, x in part["base"].items() if x is not old.get(k)})
