"""Where documents start in a chunk, and the masks that keep them from seeing each other."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CLEAR = -1000.0  # a log decay whose exponential is exactly 0, even in fp64


def running_sum(x: Tensor) -> Tensor:
    """The cumulative sum of x [..., T, size] over the tokens."""
    if not torch.compiler.is_compiling():
        return x.cumsum(-2)
    # For a few long rows, torch 2.11's compiler fails on a cumsum for a GPU.
    with torch.autocast(x.device.type, enabled=False):
        return x.new_ones(x.shape[-2], x.shape[-2]).tril() @ x


class Documents(NamedTuple):
    """Each method sets to 0 what would cross a document's start. Without `starts`, nothing does."""

    starts: Tensor | None = None  # bool [B, 1, T, 1]

    def within(self, scores: Tensor) -> Tensor:
        """Keep scores [B, H, T, T] between two tokens of one document."""
        if self.starts is None:
            return scores
        index = running_sum(self.starts.float())
        return scores * (index == index.mT)

    def continuing(self, x: Tensor) -> Tensor:
        """Keep x [B, H, T, ...] at each token that does not start a document."""
        return x if self.starts is None else x * ~self.starts

    def first(self, x: Tensor) -> Tensor:
        """Keep x [B, H, T, ...] at the tokens that may read the state before the chunk."""
        return x if self.starts is None else x * (running_sum(self.starts.float()) == 0)

    def last(self, x: Tensor) -> Tensor:
        """Keep x [B, H, T, ...] at the tokens that may write the state after the chunk."""
        if self.starts is None:
            return x
        index = running_sum(self.starts.float())
        return x * (index == index[..., -1:, :])

    def carried(self, state: Tensor) -> Tensor:
        """Keep a state [B, ...] in the rows where no document starts."""
        if self.starts is None:
            return state
        return state * ~self.starts.flatten(1).any(1).view(-1, *[1] * (state.ndim - 1))

    def sums_before(self, earlier: Tensor, x: Tensor) -> Tensor:
        """[B, H, T + 1, n]: the sum of x before each token, and after the last, from `earlier`."""
        if self.starts is None:
            return earlier + F.pad(x.cumsum(-2), (0, 0, 1, 0))
        index = running_sum(F.pad(self.starts.float(), (0, 0, 0, 1)))
        reads = (index == index.mT[..., :-1]).tril(-1)
        with torch.autocast(x.device.type, enabled=False):
            return earlier * (index == 0) + reads.to(x.dtype) @ x


ONE = Documents()  # the whole chunk is one document


def clearing_gate(log_decay: Tensor, starts: Tensor, shifted: Tensor | None) -> Tensor:
    """For the fast executors: the gate [B, H, T] that also clears ρ at `starts` [B, T].

    On a `shifted` head [H, 1, 1], a document's first token writes with a key from the document
    before. So there the second token clears ρ too.
    """
    clears = starts[:, None]
    if shifted is not None:
        clears = clears | (F.pad(clears, (1, -1)) & shifted[..., 0])
    return torch.where(clears, CLEAR, log_decay)
