"""Which parameters each named group holds, and when they are frozen."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from torch import nn

from dragon_exp.config.schema import GroupConfig
from dragon_exp.errors import UsageError, listed, suggest
from dragon_exp.models.contracts import Undecayed, conventions_of


def select(pattern: str, names: Sequence[str], key: str) -> list[str]:
    """The names that `pattern` matches: a glob, a module's name, or `re:` and a regex."""
    if pattern.startswith("re:"):
        found = [name for name in names if re.search(pattern.removeprefix("re:"), name)]
    else:
        globs = (pattern, f"{pattern}.*")
        found = [name for name in names if any(fnmatch.fnmatchcase(name, each) for each in globs)]
    if not found:
        near = suggest(pattern, {*names, *(name.partition(".")[0] for name in names)})
        raise UsageError(
            f"{key}={pattern} matches no parameter.{near} The parameters: {listed(names, 20)}."
        )
    return found


def _in_own_names(pattern: str, modules: Mapping[str, str]) -> str:
    """The presets say `embed` and `lm_head`, which a library's model may call otherwise."""
    return re.sub(r"(?<![\w.*])\w+(?![\w*])", lambda word: modules.get(word[0], word[0]), pattern)


class Groups:
    """A model's trainable parameters, each in the last group that matches it, or in none."""

    def __init__(self, configs: Mapping[str, GroupConfig], model: nn.Module) -> None:
        self.configs, self.model = configs, model
        # Parameters that the model itself froze stay out of training.
        self.sizes = {name: p.numel() for name, p in model.named_parameters() if p.requires_grad}
        self.fixed = {name for name, p in model.named_parameters() if not p.requires_grad}
        self.undecayed = set(model.undecayed_parameters() if isinstance(model, Undecayed) else ())
        self.owners: dict[str, str | None] = dict.fromkeys(self.sizes)
        for group, config in configs.items():
            pattern = _in_own_names(config.match or group, conventions_of(model).modules)
            for name in select(pattern, list(self.sizes), f"groups.{group}.match"):
                self.owners[name] = group
        for group in configs:
            if not self.members(group):
                raise UsageError(
                    f"groups.{group} is empty, since later groups match all its parameters and "
                    "the last match wins. Merge the groups, or reorder them."
                )

    def members(self, group: str | None) -> list[str]:
        return [name for name, owner in self.owners.items() if owner == group]

    def config_of(self, name: str) -> GroupConfig:
        owner = self.owners[name]
        return GroupConfig() if owner is None else self.configs[owner]

    def frozen_groups(self, step: int) -> list[str]:
        return [group for group, config in self.configs.items() if config.frozen_at(step)]

    def trainable(self, step: int) -> list[str]:
        frozen = self.frozen_groups(step)
        return [name for name, owner in self.owners.items() if owner not in frozen]

    def check_trainable(self, steps: int) -> None:
        """Refuse a run in which some step has nothing to train."""
        for step in sorted({0, *(config.freeze_from or 0 for config in self.configs.values())}):
            if step < steps and not self.trainable(step):
                raise UsageError(
                    f"No parameter is trainable at step {step}. Freeze fewer groups, or end the "
                    "run there with trainer.max_steps."
                )
