"""The optimizer that a config names, and its settings at a step."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol, cast

import torch
from torch import nn
from torch.optim import Optimizer

from dragon_exp.config.custom import CustomOptimizer
from dragon_exp.config.instantiate import instantiate
from dragon_exp.config.schema import Config, GroupConfig, OptimizerConfig
from dragon_exp.errors import UsageError, suggest
from dragon_exp.models.contracts import Hidden
from dragon_exp.optim import schedules
from dragon_exp.optim.config import MuonConfig
from dragon_exp.optim.groups import Groups, select
from dragon_exp.optim.optimizers import SGD, AdamW, Muon, Shards


def muon_matrices(config: OptimizerConfig, model: nn.Module) -> list[str]:
    """The names of the parameters that Muon updates. Call this before the model is split."""
    if not isinstance(config, MuonConfig):
        return []
    parameters = dict(model.named_parameters())
    if config.match is not None:
        names = select(config.match, list(parameters), "optimizer.match")
    elif isinstance(model, Hidden):
        names = list(model.hidden_matrices())
        for name in (name for name in names if name not in parameters):
            raise UsageError(
                f"The model's hidden_matrices gives {name}, which is not a parameter."
                f"{suggest(name, parameters)}"
            )
    else:
        raise UsageError(
            "Muon needs to know your model's hidden matrices. Set optimizer.match, or give the "
            "model a hidden_matrices method."
        )
    matrices = [name for name in names if parameters[name].ndim >= 2]
    if not matrices:
        source = "The model's hidden_matrices" if config.match is None else "optimizer.match"
        raise UsageError(f"{source} names no matrix for Muon. Set optimizer.match to some.")
    return matrices


def build_optimizer(
    config: Config,
    parameters: Mapping[str, nn.Parameter],
    groups: Groups,
    matrices: list[str],
    shards: Shards | None = None,
) -> Optimizer:
    """An optimizer over the parameters that ever train.

    A parameter group's `group` is its key under `groups`, or None. Its `name` is for monitors.
    """
    found: dict[tuple[str | None, bool, bool], dict[str, Any]] = {}
    for name, parameter in parameters.items():
        if name in groups.owners and not (own := groups.config_of(name)).always_frozen:
            is_undecayed = name in groups.undecayed and own.weight_decay is None
            key = (groups.owners[name], name in matrices, is_undecayed)
            group = found.setdefault(key, {"group": key[0], "muon": key[1], "params": []})
            group["params"].append((name, parameter))
    for (owner, is_muon, is_undecayed), group in found.items():
        if label := "/".join(filter(None, [owner, "muon" * is_muon, "undecayed" * is_undecayed])):
            group["name"] = label
        if is_undecayed:
            group["undecayed"] = True
    listed = list(found.values()) or [{"group": None, "params": []}]  # a stage may be all frozen
    context = groups.model if config.optimizer.adopts_model else shards
    return cast(Optimizer, config.optimizer.load()(config, listed, context))


def build_sgd(config: Config, groups: list[Any], shards: Shards | None) -> Optimizer:
    return SGD(groups, **_arguments(config, "momentum"))


def build_adamw(config: Config, groups: list[Any], shards: Shards | None) -> Optimizer:
    return AdamW(groups, **_arguments(config, "betas", "eps"))


def build_muon(config: Config, groups: list[Any], shards: Shards | None) -> Optimizer:
    node = cast(MuonConfig, config.optimizer)
    dtype = torch.bfloat16 if config.trainer.precision == "bf16" else torch.float32
    adamw = _arguments(config, "betas", "eps")
    return Muon(groups, node.momentum, node.per_head, node.adjust_lr, dtype, shards, **adamw)


def _arguments(config: Config, *keys: str) -> dict[str, Any]:
    return {key: getattr(config.optimizer, key) for key in ("lr", "weight_decay", *keys)}


def build_custom(config: Config, groups: list[Any], shards: Shards | None) -> Optimizer:
    node = cast(CustomOptimizer, config.optimizer)
    made = instantiate(node, "optimizer", groups, **_arguments(config))
    if not isinstance(made, Optimizer):
        raise UsageError(f"optimizer._target_={node._target_} is not a torch.optim.Optimizer.")
    decays = [node.weight_decay, node.weight_decay_final]
    decays += [group.weight_decay for group in config.groups.values()]
    if any(decays) and "weight_decay" not in made.defaults:
        raise UsageError(f"{node._target_} has no weight_decay. Set optimizer.weight_decay=0.")
    return made


class OwnSchedule(Protocol):
    """Schedulers that come with an optimizer, as its attribute `own_schedule`.

    They set the `base` of each parameter group, which takes the place of the optimizer's keys.
    """

    configs: list[Any]  # Lightning's record of each scheduler
    observed: dict[int, dict[str, float]]  # their whole state

    def advance_to(self, step: int) -> None:
        """Set the bases of the update that follows `step`. Steps only go forward."""

    def monitors(self, step: int) -> bool:
        """Whether they read a metric at this step, which ends an epoch."""

    def observe(self, step: int, metrics: Mapping[str, Any]) -> None: ...


Base = tuple[float, float] | None  # a learning rate and a weight decay


def own_schedule(optimizer: Optimizer) -> OwnSchedule | None:
    return getattr(optimizer, "own_schedule", None)


def _base(group: Mapping[str, Any]) -> Base:
    base = group.get("base")
    return base and (float(base["lr"]), float(base.get("weight_decay", 0)))


def current_bases(optimizer: Optimizer) -> Mapping[str | None, Base]:
    """For reports: each named group's base. One without parameters gets the optimizer's first."""
    found = {group["group"]: _base(group) for group in reversed(optimizer.param_groups)}
    first = _base(optimizer.param_groups[0])
    return defaultdict(lambda: first, found)


def settings_at(
    config: Config, name: str | None, step: int, base: Base = None
) -> tuple[float, float]:
    """A group's learning rate and weight decay for the update that follows `step`."""
    node, group = config.optimizer, GroupConfig() if name is None else config.groups[name]
    assert config.schedule.total_steps is not None
    peak, decay = base or (node.lr, schedules.weight_decay(node, config.schedule.total_steps, step))
    factor = schedules.lr_factor(group.schedule or config.schedule, step, node.lr or 1.0)
    lr = peak * group.lr_scale * factor
    if group.weight_decay is not None:  # it ramps in proportion, so a decay of 0 stays 0
        decay = group.weight_decay * (decay / node.weight_decay if node.weight_decay else 1)
    return lr, decay


def check_settings(config: Config, optimizer: Optimizer) -> None:
    """A user's schedule may fail at its first step, or run out before the last."""
    for step in (0, config.trainer.max_steps - 1):
        apply_settings(optimizer, config, step)
        for name in (None, *config.groups):  # those without parameters are logged too
            settings_at(config, name, step, current_bases(optimizer)[name])


def apply_settings(optimizer: torch.optim.Optimizer, config: Config, step: int) -> None:
    if own := own_schedule(optimizer):
        own.advance_to(step)
    for group in optimizer.param_groups:
        settings = settings_at(config, group["group"], step, _base(group))
        group["lr"], group["weight_decay"] = settings
        if group.get("undecayed"):
            group["weight_decay"] = 0.0
