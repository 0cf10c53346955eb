"""Shortens the imports of a run, which take most of its time to start."""

import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from typing import Any

_NEEDED = {"__about__": "__version__", "metric": "Metric", "collections": "MetricCollection"}


def skip_unused_metrics() -> None:
    """Import only the two classes of torchmetrics that Lightning needs.

    The whole package brings scipy, torchvision and transformers, if those are installed. Any other
    name in it still works, and imports the rest.
    """
    if "torchmetrics" in sys.modules or not (spec := importlib.util.find_spec("torchmetrics")):
        return
    package = sys.modules["torchmetrics"] = importlib.util.module_from_spec(spec)
    vars(package)["_logger"] = logging.getLogger("torchmetrics")  # its modules import this
    try:
        importlib.import_module("torchmetrics.utilities")  # first, as it is in a cycle with metric
        for module, name in _NEEDED.items():
            setattr(package, name, getattr(importlib.import_module(f"torchmetrics.{module}"), name))
    except (ImportError, AttributeError):  # a later version may be arranged otherwise
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchmetrics"]:
            del sys.modules[name]
        return

    def import_the_rest(name: str) -> Any:
        if not name.startswith("_") and spec.loader:  # tools probe every module for private names
            del package.__getattr__
            spec.loader.exec_module(package)
            return getattr(package, name)
        raise AttributeError(name)

    vars(package)["__getattr__"] = import_the_rest


def bytecode_advice() -> str | None:
    """What to do if Python compiles the imported torch from its source at every start."""
    cached = sys.modules["torch"].__spec__.cached  # type: ignore[union-attr]
    if cached is None or Path(cached).exists():
        return None
    return (
        "Python keeps no bytecode of torch here, which doubles the time to start. Unset "
        "PYTHONDONTWRITEBYTECODE, and set PYTHONPYCACHEPREFIX to a folder that you can write."
    )
