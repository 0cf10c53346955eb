"""The one table of built-in models, data, tasks, optimizers, layouts, callbacks and loggers.

Each module below lists its config classes in `CHOICES`, and imports no torch. The modules are
named, not imported, so this package does not depend on the code that they belong to.
"""

import importlib
from functools import cache
from typing import Any

# The first choice of a group is its default.
MODULES = [
    "dragon_exp.models.dragon.config",
    "dragon_exp.models.config",
    "dragon_exp.models.hf.config",
    "dragon_exp.data.config",
    "dragon_exp.data.recall.config",
    "dragon_exp.optim.config",
    "dragon_exp.parallel.config",
    "dragon_exp.training.callbacks.config",
    "dragon_exp.training.loggers.config",
    "dragon_exp.tasks.lm.config",
    "dragon_exp.tasks.stream.config",
    "dragon_exp.tasks.gdpo.config",
    "dragon_exp.tasks.distill.config",
    "dragon_exp.tasks.module.config",
    "dragon_exp.config.custom",
]


@cache
def choice_classes() -> dict[str, dict[str, Any]]:
    """The config class of each choice, by its group and its name."""
    found: dict[str, dict[str, Any]] = {}
    for module in MODULES:
        for cls in importlib.import_module(module).CHOICES:
            found.setdefault(cls.config_group, {})[cls.name] = cls
    return found


def default_choice(group: str) -> Any:
    return next(iter(choice_classes()[group].values()))()
