"""A model, data and a task of your own, with no tokens in sight.

    python -m dragon_exp --config-dir examples/regression experiment=regression

The model's output is `frozen.weight + active`, and the loss its squared distance from targets
around zero. With `frozen` frozen, `active` has to become the negative of `frozen.weight`.
"""

import torch
from torch import Tensor, nn


class TwoParameters(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frozen = nn.Linear(2, 1, bias=False)
        self.active = nn.Parameter(torch.randn(1, 2))

    def forward(self) -> Tensor:
        """[1, 2]"""
        return self.frozen.weight + self.active


class Targets(torch.utils.data.Dataset):
    """A plain map-style dataset. Shuffling, sharding and the validation split are done for it."""

    def __init__(self, size: int, noise: float) -> None:
        # Its own generator, so that runs of every seed see the same data and can be compared.
        self.points = noise * torch.randn(size, 2, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> Tensor:
        return self.points[index]


class SquaredError:
    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, int, dict[str, Tensor]]:
        """Sums, not means: the step divides by the count over all ranks and micro-batches."""
        errors = model() - batch
        return errors.square().sum(), errors.numel(), {"absolute_error": errors.abs().sum()}
