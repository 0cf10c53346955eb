"""Ends a run whose validation metric has stopped improving."""

import math
from typing import Any

from dragon_exp.errors import RunError, suggest
from dragon_exp.training.callbacks.base import Order, StepCallback
from dragon_exp.training.callbacks.config import EarlyStoppingConfig
from dragon_exp.training.module import Stop


class EarlyStopping(StepCallback):
    order = Order.CONTROL

    def __init__(self, name: str, config: EarlyStoppingConfig) -> None:
        self.config = config
        self.best, self.waited = math.inf, 0

    def on_step_end(self) -> None:
        module, config = self.module, self.config
        # Skip the extra validation at the last step, or an extended run would count one too many.
        if "val/loss" not in module.row or module.step % (module.config.trainer.val_every or 1):
            return
        if config.monitor not in module.row and module.step == 0 and "train/" in config.monitor:
            return
        if config.monitor not in module.row:
            raise RunError(
                f"Early stopping monitors {config.monitor}, which is not logged."
                f"{suggest(config.monitor, module.row)} The metrics: {', '.join(module.row)}."
            )
        value = float(self.strategy.broadcast(module.row[config.monitor]))
        value *= 1 if config.mode == "min" else -1
        if value < self.best - config.min_delta:
            self.best, self.waited = value, 0
        else:
            self.waited += 1
        if self.waited >= config.patience and module.step < module.config.trainer.max_steps:
            module.stop = Stop("finished", "early_stopping")

    @property
    def state_key(self) -> str:
        return f"EarlyStopping:{self.config.monitor}"

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.waited = state_dict["best"], state_dict["waited"]
