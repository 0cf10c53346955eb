"""Spare a run the seconds that Lightning spends importing metrics which the run never uses.

Lightning needs two classes of torchmetrics. But importing that package imports all its metrics,
and with them scipy, torchvision and transformers, if those are installed.
"""

import importlib
import importlib.util
import logging
import sys
from typing import Any

_NEEDED = {"__about__": "__version__", "metric": "Metric", "collections": "MetricCollection"}


def skip_unused_metrics() -> None:
    """Import only those two. Any other name of the package still works, and imports the rest."""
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
