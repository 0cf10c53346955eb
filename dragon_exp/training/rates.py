"""The optimizer's settings: the schedule's values, with any changes that callbacks make."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from dragon_exp.config.schema import Config, GroupConfig
from dragon_exp.optim.build import apply_settings, current_bases, settings_at

SCHEDULED = ("lr", "weight_decay")
Settings = dict[str, Any]


class Rates:
    """Writes each update's settings ahead of its callbacks, as a Lightning scheduler does.

    A learning rate or decay that a callback sets between updates keeps its ratio to the schedule,
    as with torch's chainable schedulers. One that it sets during an update holds for that update.
    """

    def __init__(self, config: Config, optimizer: Optimizer) -> None:
        self.config, self.step = config, 0
        apply_settings(optimizer, config, 0)
        self._planned = [_plain(group) for group in optimizer.param_groups]  # without callbacks
        self._before: list[Settings] = []
        self.changed: dict[str, float] = {}  # the metrics that callbacks changed in the last update

    def before_update(self, optimizer: Optimizer) -> None:
        self._before = [_scheduled(group) for group in optimizer.param_groups]
        self._bases = current_bases(optimizer)

    def scheduled(self, name: str | None, step: int) -> tuple[float, float]:
        """A group's learning rate and decay in the last update, which followed `step`."""
        return settings_at(self.config, name, step, self._bases[name])

    def after_update(self, optimizer: Optimizer) -> None:
        groups, self.changed = optimizer.param_groups, {}
        for group, planned, before in zip(groups, self._planned, self._before, strict=True):
            for key in SCHEDULED:
                if group[key] != planned[key]:
                    for metric in self._metrics_of(group["group"], key, groups):
                        self.changed.setdefault(metric, float(group[key]))
            group.update(before)
        self.move_to(self.step + 1, optimizer)

    def _metrics_of(self, name: str | None, key: str, groups: Iterable[Settings]) -> list[str]:
        """The metrics that show a group's setting. Ungrouped parameters have the plain names."""
        if name is None:
            return [key]
        config, default = self.config.groups[name], GroupConfig()
        own = ("lr_scale", "schedule") if key == "lr" else ("weight_decay",)
        is_ordinary = all(getattr(config, each) == getattr(default, each) for each in own)
        stands_in = is_ordinary and all(group["group"] is not None for group in groups)
        return [f"{key}/{name}", *[key] * stands_in]

    def move_to(self, step: int, optimizer: Optimizer) -> None:
        """Set the settings of the update that follows `step`, if the run has that update."""
        if step >= self.config.trainer.max_steps:
            return
        held = [_scheduled(group) for group in optimizer.param_groups]
        apply_settings(optimizer, self.config, step)
        self.step = step
        for group, planned, values in zip(optimizer.param_groups, self._planned, held, strict=True):
            for key, value in values.items():
                old, new = planned[key], group[key]
                planned[key] = new
                if value != old and new == old:
                    group[key] = value
                elif value != old and old:
                    group[key] = value * (new / old)

    def changes(self, optimizer: Optimizer) -> dict[str, Settings]:
        """What callbacks have set, by parameter name, since groups differ between layouts."""
        return {
            name: changed
            for group, planned in zip(optimizer.param_groups, self._planned, strict=True)
            if (changed := {k: v for k, v in _plain(group).items() if v != planned.get(k)})
            for name in group.get("param_names", ())
        }

    def load_changes(self, changes: Mapping[str, Settings], optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for name in group.get("param_names", ()):
                group.update(changes.get(name, {}))


def _scheduled(group: Settings) -> Settings:
    return {key: float(group[key]) for key in SCHEDULED}


def _plain(group: Settings) -> Settings:
    """The settings that are numbers, or tuples of them such as `betas`."""
    return {k: v for k, v in group.items() if isinstance(v, int | float | tuple)}
