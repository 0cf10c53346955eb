"""Next-token prediction."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.data.contracts import IGNORE
from dragon_exp.step.contracts import Loss


class LanguageModeling:
    """Cross-entropy in nats. A batch has `inputs` and `targets` [B, T], by name or as a pair."""

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        return self.score(model(self.inputs(batch)), batch)

    def inputs(self, batch: Any) -> Tensor:
        return batch["inputs"] if isinstance(batch, Mapping) else batch[0]

    def score(self, outputs: Tensor, batch: Any) -> Loss:
        targets = (batch["targets"] if isinstance(batch, Mapping) else batch[1]).flatten()
        logits = outputs.flatten(0, -2).float()
        losses = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
        return losses.sum(), (targets != IGNORE).sum()
