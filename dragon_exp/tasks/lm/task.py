"""Next-token prediction."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import IGNORE, Dataset, starts_of
from dragon_exp.kernels.head import LEAST_VOCABULARY, summed_cross_entropy
from dragon_exp.models.contracts import Summed
from dragon_exp.models.head import takes_head
from dragon_exp.step.contracts import Loss, Metric


@runtime_checkable
class ScoresLogits(Protocol):
    """A dataset with metrics of its own, such as the share of puzzles solved."""

    def logit_metrics(self, logits: Tensor, batch: Any) -> dict[str, Metric]: ...


class LanguageModeling:
    """Cross-entropy in nats. A batch has `inputs` and `targets` [B, T], by name or as a pair.

    With a large `vocab_size`, the model's head and the loss are computed together, if it can be.
    """

    def __init__(
        self, metrics: Callable[[Tensor, Any], dict[str, Metric]] | None = None, vocab_size: int = 0
    ) -> None:
        self._metrics = metrics
        self._fuses_head = metrics is None and vocab_size >= LEAST_VOCABULARY

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        return self.score(model(self.inputs(batch), **self.model_options(model, batch)), batch)

    def inputs(self, batch: Any) -> Tensor:
        return batch["inputs"] if isinstance(batch, Mapping) else batch[0]

    def model_options(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        def head(stream: Tensor, matrix: Tensor) -> Summed:
            return Summed(summed_cross_entropy(stream, matrix, _targets(batch)))

        fuses = self._fuses_head and takes_head(model)
        return starts_of(batch) | ({"head": head} if fuses else {})

    def score(self, outputs: Tensor, batch: Any) -> Loss:
        """`outputs` is the logits, or the summed loss from a model that was given a head."""
        total, targets = outputs, _targets(batch).flatten()
        if outputs.ndim:
            logits = outputs.flatten(0, -2).float()
            total = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none").sum()
        sums = total, (targets != IGNORE).sum()
        return (*sums, self._metrics(outputs, batch)) if self._metrics else sums


def _targets(batch: Any) -> Tensor:
    return batch["targets"] if isinstance(batch, Mapping) else batch[1]


def build_lm(config: Config, dataset: Dataset) -> LanguageModeling:
    metrics = dataset.logit_metrics if isinstance(dataset, ScoresLogits) else None
    return LanguageModeling(metrics, getattr(dataset, "vocab_size", None) or 0)
