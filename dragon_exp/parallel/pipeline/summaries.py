"""A pipeline rank's cache of block summaries, for its later spans of the same micro-batch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dragon_exp.models.contracts import Summarizing


def held_counts(model: nn.Module, spans: Sequence[range], stages: int) -> list[int]:
    """For each span, the summaries that its rank has from its span before."""
    if not isinstance(model, Summarizing):
        return [0] * len(spans)
    return [0] * stages + [model.summaries_after(span[-1]) for span in spans[:-stages]]


class SummaryCache:
    """Takes out of a message what its receiver has, and puts it back there.

    A later span goes backward before an earlier one. So the gradient of a kept summary waits on
    its rank, and travels on with the earlier span's.
    """

    def __init__(self, held: Sequence[int], stages: int) -> None:
        self.held, self.stages = held, stages
        self._kept: dict[tuple[int, int], Tensor] = {}  # by the span that needs it, and micro-batch

    def complete(self, span: int, micro_batch: int, message: Tensor) -> Tensor:
        """The span's whole input."""
        if not self.held[span]:
            return message
        return torch.cat([self._kept.pop((span, micro_batch)), message])

    def shorten(self, span: int, micro_batch: int, out: Tensor) -> Tensor:
        """What to send of the span's output."""
        later = span + self.stages
        if later < len(self.held) and self.held[later]:
            kept = out[: self.held[later]].detach().requires_grad_(out.requires_grad)
            self._kept[later, micro_batch] = kept
            if out.requires_grad:
                out.register_hook(partial(_with_gradient_of, kept))
        return out[self.held[span + 1] :] if self.held[span + 1] else out


def _with_gradient_of(kept: Tensor, gradient: Tensor) -> Tensor:
    if kept.grad is None:  # torch's schedules first go backward only to learn the shapes
        return gradient
    return torch.cat([gradient[: len(kept)] + kept.grad, gradient[len(kept) :]])
