"""Data that is slow to read, to measure data.workers. docs/lightning.md has the command."""

import time

import torch
from torch import Tensor


class SlowImages(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Each item waits, as a file on a network disk does."""

    def __init__(self, size: int, seconds: float = 0.005) -> None:
        self.size, self.seconds = size, seconds

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        time.sleep(self.seconds)
        return torch.randn(1, 16, 16), index % 4
