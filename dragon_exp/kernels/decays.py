"""How much of a write is left when a later token reads it.

The passes take a `decay` in one of two forms, or None for no decay:

- log γ, [H]. ρ is multiplied by γ after each write.
- A gate's clock, [H, B, chunks, C]: the running sum of ℓ, restarted in each chunk. Token t reads
  what token s wrote, times e^(clock_t − clock_s). The clock is in fp64, since a small difference of
  two large sums would lose its digits in fp32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dragon_exp.kernels.layer import wide


class Spans(NamedTuple):
    """A number for each stretch of a chunk over which ρ decays. Axes of size 1 broadcast."""

    read: Tensor  # [H, B, chunks, C, 1], from the chunk's start to a token
    write: Tensor  # [H, B, chunks, C, 1], from a token to the chunk's end
    chunk: Tensor  # [H, B, chunks], from its start to its end


def clock(gate: Tensor) -> Tensor:
    """The clock of ℓ [B, H, chunks, C]."""
    return gate.transpose(0, 1).double().cumsum(-1)


def is_clock(decay: Tensor) -> bool:
    return decay.ndim > 1


def lags(size: int, columns: int, device: torch.device) -> Tensor:
    """[C, columns]: t - s below the diagonal, and 0 elsewhere, where γ^(t-s) would overflow."""
    t = torch.arange(size, device=device)
    return (t[:, None] - t[:columns]).clamp_(min=0)


def causal_(scores: Tensor, decay: Tensor | None) -> Tensor:
    """In place, decay scores[..., t, s] from s to t, and zero them unless s < t.

    The scores may be only the first columns of each chunk's.
    """
    size, columns = scores.shape[-2:]
    if decay is not None and is_clock(decay):
        elapsed = decay[..., None] - decay[..., None, :columns]
        scores *= elapsed.to(wide(scores.dtype)).clamp_(max=0).exp_()
    elif decay is not None:
        scores *= (decay.view(-1, 1, 1, 1, 1) * lags(size, columns, scores.device)).exp()
    return scores.tril_(-1)


def ages(like: Tensor, length: int) -> Spans:
    """How many times γ applies. The last chunk's padding takes no time."""
    chunks, size = like.shape[2:4]
    read = torch.arange(size, device=like.device)[:, None]
    chunk = (length - size * torch.arange(chunks, device=like.device)).clamp_(0, size)
    return Spans(read, (chunk[:, None, None] - read).clamp_(min=0), chunk)


def fades(decay: Tensor | None, like: Tensor, length: int) -> Spans | tuple[None, None, None]:
    """The factors that decay applies, for activations `like` of `length` tokens before padding."""
    if decay is None:
        return None, None, None
    if is_clock(decay):
        logs = decay[..., None], (decay[..., -1:] - decay)[..., None], decay[..., -1]
        return Spans(*(log.to(wide(like.dtype)).exp() for log in logs))
    read, write, chunk = ages(like, length)
    by_head = decay.view(-1, 1, 1, 1, 1)
    return Spans(
        (by_head * read).exp(), (by_head * write).exp(), (by_head[..., 0, 0] * chunk).exp()
    )


def faded(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else (x * factor).to(x.dtype)
