"""Next-token prediction."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import IGNORE, Dataset, starts_of
from dragon_exp.step.contracts import Loss, Metric


@runtime_checkable
class ScoresLogits(Protocol):
    """A dataset with metrics of its own, such as the share of puzzles solved."""

    def logit_metrics(self, logits: Tensor, batch: Any) -> dict[str, Metric]: ...


class LanguageModeling:
    """Cross-entropy in nats. A batch has `inputs` and `targets` [B, T], by name or as a pair."""

    def __init__(self, metrics: Callable[[Tensor, Any], dict[str, Metric]] | None = None) -> None:
        self._metrics = metrics

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        return self.score(model(self.inputs(batch), **starts_of(batch)), batch)

    def inputs(self, batch: Any) -> Tensor:
        return batch["inputs"] if isinstance(batch, Mapping) else batch[0]

    def score(self, outputs: Tensor, batch: Any) -> Loss:
        targets = (batch["targets"] if isinstance(batch, Mapping) else batch[1]).flatten()
        logits = outputs.flatten(0, -2).float()
        losses = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
        sums = losses.sum(), (targets != IGNORE).sum()
        return (*sums, self._metrics(outputs, batch)) if self._metrics else sums


def build_lm(config: Config, dataset: Dataset) -> LanguageModeling:
    return LanguageModeling(dataset.logit_metrics if isinstance(dataset, ScoresLogits) else None)
