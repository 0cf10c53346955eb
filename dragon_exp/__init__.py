"""Train Dragon Hatchling models, their baselines and your own.

The names in `__all__` are the public API. Each is imported when first used, so that the command
line can check a config before torch loads.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dragon_exp.api import compose, load, train
    from dragon_exp.data.contracts import Dataset
    from dragon_exp.errors import RunError, UsageError
    from dragon_exp.models.contracts import (
        Hidden,
        Initialized,
        Keyed,
        Replayable,
        Share,
        SplitAxes,
        Splittable,
        Stage,
        Staged,
        State,
        Stateful,
    )
    from dragon_exp.runs.job import Result
    from dragon_exp.runtime.program import TrainingProgram
    from dragon_exp.tasks.contracts import PipelineTask, Task
    from dragon_exp.workflows.trained import Trained

__all__ = [
    "Dataset",
    "Hidden",
    "Initialized",
    "Keyed",
    "PipelineTask",
    "Replayable",
    "Result",
    "RunError",
    "Share",
    "SplitAxes",
    "Splittable",
    "Stage",
    "Staged",
    "State",
    "Stateful",
    "Task",
    "Trained",
    "TrainingProgram",
    "UsageError",
    "compose",
    "load",
    "train",
]

# Those that need no torch come first.
_HOMES = [
    "errors",
    "api",
    "data.contracts",
    "models.contracts",
    "runtime.program",
    "tasks.contracts",
    "workflows.trained",
]


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else []:
        module = importlib.import_module(f"{__name__}.{home}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
