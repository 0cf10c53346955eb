"""Caches block summaries on a pipeline rank, so that it receives each only once."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dragon_exp.models.contracts import Summarizing


def held_counts(model: nn.Module, spans: Sequence[range], stages: int) -> list[int]:
    """For each span, how many summaries its rank already has from its previous span."""
    if not isinstance(model, Summarizing):
        return [0] * len(spans)
    return [0] * stages + [model.summaries_after(span[-1]) for span in spans[:-stages]]


class SummaryCache:
    """The sender drops the summaries that the receiver has, and the receiver restores them.

    A later span runs its backward pass before an earlier one. So a cached summary's gradient stays
    on its rank, and is added to the earlier span's.
    """

    def __init__(self, held: Sequence[int], stages: int) -> None:
        self.held, self.stages = held, stages
        self._kept: dict[tuple[int, int], Tensor] = {}  # by the span that needs it, and micro-batch

    def complete(self, span: int, micro_batch: int, message: Tensor) -> Tensor:
        """The span's whole input: the cached summaries, then the message."""
        if not self.held[span]:
            return message
        return torch.cat([self._kept.pop((span, micro_batch)), message])

    def shorten(self, span: int, micro_batch: int, out: Tensor) -> Tensor:
        """Cache what this rank's next span needs, and return the part of `out` to send."""
        later = span + self.stages
        if later < len(self.held) and self.held[later]:
            kept = out[: self.held[later]].detach().requires_grad_(out.requires_grad)
            self._kept[later, micro_batch] = kept
            if out.requires_grad:
                out.register_hook(partial(_with_gradient_of, kept))
        return out[self.held[span + 1] :] if self.held[span + 1] else out


def _with_gradient_of(kept: Tensor, gradient: Tensor) -> Tensor:
    if kept.grad is None:  # torch's schedules start with a backward pass that only finds shapes
        return gradient
    return torch.cat([gradient[: len(kept)] + kept.grad, gradient[len(kept) :]])
