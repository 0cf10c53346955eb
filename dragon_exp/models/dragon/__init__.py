"""The Dragon Hatchling model. `Dragon` is imported on first use, since `config` needs no torch."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "Dragon":
        return importlib.import_module(f"{__name__}.model").Dragon
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
