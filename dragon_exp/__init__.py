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
    from dragon_exp.hardware.memory import MemoryUsage, memory_usage, release_memory
    from dragon_exp.inference.trained import Trained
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
        Summarizing,
    )
    from dragon_exp.models.dragon.mixers.base import Mixer
    from dragon_exp.models.dragon.model import Dragon
    from dragon_exp.models.gpt import GPT
    from dragon_exp.runs.job import Result
    from dragon_exp.step.contracts import Committing, Host, PipelineTask, Preparing, Task
    from dragon_exp.step.program import TrainingProgram

__all__ = [
    "GPT",
    "Committing",
    "Dataset",
    "Dragon",
    "Hidden",
    "Host",
    "Initialized",
    "Keyed",
    "MemoryUsage",
    "Mixer",
    "PipelineTask",
    "Preparing",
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
    "Summarizing",
    "Task",
    "Trained",
    "TrainingProgram",
    "UsageError",
    "compose",
    "load",
    "memory_usage",
    "release_memory",
    "train",
]

# The modules to search for a public name. Those that need no torch come first.
_MODULES = [
    "errors",
    "api",
    "data.contracts",
    "models.contracts",
    "models.dragon.mixers.base",
    "models.dragon.model",
    "models.gpt",
    "hardware.memory",
    "step.program",
    "step.contracts",
    "inference.trained",
]


def __getattr__(name: str) -> Any:
    for path in _MODULES if name in __all__ else []:
        module = importlib.import_module(f"{__name__}.{path}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
