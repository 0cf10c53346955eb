"""A step's gradients: the passes, the mean over all ranks, clipping and fp16 loss scaling."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dragon_exp.config.schema import OptimizerConfig
from dragon_exp.hardware.devices import widest_float
from dragon_exp.optim.lists import by_device_and_dtype, flat_chunks


class MicroBatch(NamedTuple):
    data: Any
    keys: Tensor | None = None  # int32 [B], for dropout


class Sums(NamedTuple):
    """A loss and a task's own metrics, summed over `size` targets."""

    loss: Tensor
    size: Tensor
    metrics: dict[str, Tensor]


OWN_COUNT = ":count"  # metric NAME's own count is summed as NAME:count


def means(sums: dict[str, float], count: float) -> dict[str, float]:
    """Divide each metric by its own count, or else by `count`. A mean of nothing is left out."""
    return {
        name: value / size
        for name, value in sums.items()
        if not name.endswith(OWN_COUNT) and (size := sums.get(name + OWN_COUNT, count))
    }


def add_up(parts: Iterable[Sums], device: torch.device) -> Sums:
    """The total, detached, in the widest float."""
    dtype, parts = widest_float(device), list(parts)

    def total(values: list[Tensor]) -> Tensor:
        wide = [value.detach().to(device, dtype) for value in values]
        return reduce(torch.add, wide) if wide else torch.zeros((), dtype=dtype, device=device)

    names = dict.fromkeys(name for part in parts for name in part.metrics)
    return Sums(
        total([part.loss for part in parts]),
        total([part.size for part in parts]),
        {name: total([p.metrics[name] for p in parts if name in p.metrics]) for name in names},
    )


class Engine(Protocol):
    """What the step needs from a layout."""

    gradient_divisor: int  # the layout's gradients are the sum over all rows, divided by this

    def backward_passes(self, batches: Sequence[MicroBatch], scale: float) -> Sums:
        """Compute gradients of `scale` × the summed loss. Exactly one rank reports each row."""

    def gradients(self) -> list[tuple[Tensor, int]]:
        """This rank's gradient tensors, each with how many ranks hold the same elements."""

    def sum_over_world(self, values: Tensor) -> Tensor: ...

    def update(self) -> None:
        """Step the optimizer, and drop the gradients."""

    def discard(self) -> None:
        """Drop gradients that overflowed."""


class StepResult(NamedTuple):
    totals: Tensor  # [3]: the mean loss, the gradient's norm before clipping, the count
    metrics: dict[str, Tensor]  # this rank's sums


def compute_gradients(
    engine: Engine, batches: Sequence[MicroBatch], clip: OptimizerConfig, scale: float = 1.0
) -> StepResult:
    """Compute the clipped gradients of the global mean loss, without waiting for the device.

    The count is known only after the passes. So they backpropagate the summed loss, and one factor
    then both divides and clips.
    """
    sums = engine.backward_passes(batches, scale)
    held = engine.gradients()
    squares = _squared_norm(held, sums.loss)
    loss, count, squares = engine.sum_over_world(torch.stack([sums.loss, sums.size, squares]))
    divisor = count.masked_fill(count == 0, 1)  # every target of a step may be masked
    factor = divisor.reciprocal()
    if engine.gradient_divisor != scale:
        factor = factor * (engine.gradient_divisor / scale)
    norm = squares.sqrt() * factor
    if clip.clip_norm is not None:
        factor = factor * (clip.clip_norm / (norm + 1e-6)).clamp(max=1)
    for gradients in map(flat_chunks, by_device_and_dtype(gradient for gradient, _ in held)):
        torch._foreach_mul_(gradients, factor.to(gradients[0].device, torch.float32))
        if clip.clip_value is not None:
            torch._foreach_clamp_min_(gradients, -clip.clip_value)
            torch._foreach_clamp_max_(gradients, clip.clip_value)
    return StepResult(torch.stack([loss / divisor, norm, count]), sums.metrics)


def _squared_norm(held: list[tuple[Tensor, int]], like: Tensor) -> Tensor:
    """This rank's share of the gradient's squared norm."""
    shares = []
    for copies in sorted({copies for _, copies in held}):
        for alike in by_device_and_dtype(x for x, count in held if count == copies and x.numel()):
            dtype = like.dtype if alike[0].is_cpu else None
            norms = torch.stack(torch._foreach_norm(alike, 2, dtype=dtype)).to(like)
            squares = norms.square().sum()
            shares.append(squares if copies == 1 else squares / copies)
    return reduce(torch.add, shares) if shares else torch.zeros_like(like)


class LossScale:
    """Keeps fp16 gradients in range. A step that overflows is run again, so none is lost."""

    GROWTH_INTERVAL = 200
    LEAST, MOST = 2.0**-24, 2.0**16

    def __init__(self) -> None:
        self.value = 1.0  # summing the loss already scales it by the count

    def attempt(
        self, engine: Engine, step: int, compute: Callable[[float], StepResult]
    ) -> StepResult:
        if step and step % self.GROWTH_INTERVAL == 0:
            self.value = min(2 * self.value, self.MOST)
        while True:
            outcome = compute(self.value)
            loss_is_finite, norm_is_finite, _ = outcome.totals.isfinite().tolist()
            if norm_is_finite or not loss_is_finite or self.value <= self.LEAST:
                return outcome
            engine.discard()
            self.value /= 2
