"""How a model hands the last product of its logits to a task's `Head`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dragon_exp.models.contracts import Head, Headed, offers

_WITHOUT_LOGITS = ("deepspeed.", "dragon_exp.")  # their hooks take any output


@torch.compiler.assume_constant_result
def takes_head(model: nn.Module) -> bool:
    """Whether the model may skip its logits: it offers to, and no hook or patch reads them."""
    if not offers(model, Headed) or model not in (modules := model.head_modules()):
        return False
    added = [x for m in modules for x in (*m._forward_hooks.values(), vars(m).get("forward")) if x]
    return all(getattr(x, "__module__", "").startswith(_WITHOUT_LOGITS) for x in added)


class LinearHead(nn.Linear):
    """A head without a bias. A `Head` runs inside its forward, where ZeRO gathers the weight."""

    head: Head | None = None

    def forward(self, stream: Tensor) -> Any:
        return super().forward(stream) if self.head is None else self.head(stream, self.weight.T)

    @contextmanager
    def computed_by(self, head: Head) -> Iterator[None]:
        self.head = head
        try:
            yield
        finally:
            self.head = None
