"""Supervision on rows that are each a prompt and its completion."""

from typing import Any

from torch import Tensor

from dragon_exp.data.contracts import IGNORE
from dragon_exp.step.contracts import Loss
from dragon_exp.tasks.lm.task import LanguageModeling


class Completing(LanguageModeling):
    """`solved` is the share of rows whose greedy answer is the completion, token for token."""

    def score(self, outputs: Tensor, batch: Any) -> Loss:
        loss, count, *_ = super().score(outputs, batch)
        targets = batch["targets"]
        is_right = (outputs.argmax(-1) == targets) | (targets == IGNORE)
        return loss, count, {"solved": (is_right.all(-1).sum(), len(targets))}
