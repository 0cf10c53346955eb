"""What `module.log` does with a value. Lightning's own would bypass metrics.jsonl."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.distributed.tensor import DTensor

from dragon_exp.errors import RunError

Weighted = tuple[float, float]  # a value, and its rows. A dummy row counts as none.
_COMBINE: dict[str, Any] = {"sum": sum, "min": min, "max": max}


def reduced(reduce_fx: str | Callable[..., Any], values: list[Weighted]) -> Weighted:
    kind = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if kind not in ("mean", "avg", *_COMBINE):
        raise RunError(f"log takes reduce_fx mean, sum, min or max, not {reduce_fx!r}.")
    counted = [(value, rows) for value, rows in values if rows]
    total = sum(rows for _, rows in counted)
    if not counted:
        return values[-1]
    if kind in _COMBINE:
        return _COMBINE[kind](value for value, _ in counted), total
    return sum(value * rows for value, rows in counted) / total, total


def loggable(name: str, value: Any) -> Any:
    if isinstance(value, nn.Module):
        raise RunError(f"A callback logs {name} as a metric object. Log its compute() instead.")
    # What is computed from FSDP's weights or gradients, such as a norm, is this rank's share.
    return value.full_tensor() if isinstance(value, DTensor) else value


class MetricLog:
    def __init__(self) -> None:
        self.row: dict[str, Any] = {}  # this step's metrics
        self.over_epoch: dict[str, Weighted] = {}  # what is logged with `on_epoch`, so far
        self.over_validation: dict[str, Weighted] = {}
        self.on_bar = {"train/loss", "val/loss"}
        self.unwritten: set[str] = set()  # logged with logger=False: only callbacks see them

    def record(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        """Put final values in the row, and where callbacks and progress bars look for them."""
        for_callbacks = trainer.callback_metrics
        for name, value in metrics.items():
            for_callbacks[name] = torch.as_tensor(value).detach()
            if name in self.on_bar:
                trainer.progress_bar_metrics[name] = float(value)
            if name not in self.unwritten:
                self.row[name], trainer.logged_metrics[name] = value, for_callbacks[name]

    def record_reduced(self, trainer: Trainer, values: dict[str, Weighted]) -> None:
        """Record `over_epoch` or `over_validation`, and empty it."""
        self.record(trainer, {name: value for name, (value, rows) in values.items() if rows})
        values.clear()
