"""Freezes and thaws parameter groups by step."""

from typing import Any

import torch

from dragon_exp.errors import listed
from dragon_exp.runs.console import log
from dragon_exp.training.callbacks.base import Order, StepCallback


class Freezing(StepCallback):
    """A frozen parameter gets no gradient, so the optimizer leaves it and its state alone."""

    order = Order.CONTROL

    def __init__(self) -> None:
        self.frozen: list[str] = []

    def on_train_batch_start(self, *_: Any) -> None:
        groups, step = self.module.groups, self.module.step
        frozen = groups.frozen_groups(step)
        if frozen == self.frozen:
            return
        self.strategy.set_trainable(groups.trainable(step))
        if self.module.objective.compiles:
            torch.compiler.reset()  # torch 2.11 would keep a graph with the old set's gradients
        changes = [
            f"{'froze' if group in frozen else 'thawed'} {group} "
            f"({listed(groups.members(group), 4)})"
            for group in groups.configs
            if (group in frozen) != (group in self.frozen)
        ]
        self.frozen = frozen
        log.info(
            f"Step {step}: {'; '.join(changes)}. {self._count(step):,} of "
            f"{sum(groups.sizes.values()):,} parameters are trainable."
        )

    def on_step_end(self) -> None:
        if self.module.writes_row and self.module.step:
            self.module.log("train/trainable_parameters", self._count(self.module.step - 1))

    def _count(self, step: int) -> int:
        return sum(self.module.groups.sizes[name] for name in self.module.groups.trainable(step))
