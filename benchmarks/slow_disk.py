"""Data that is slow to read, to measure data.workers.

    python -m dragon_exp -m -cd examples/image_classifier experiment=shapes trainer.max_steps=100 \\
        trainer.val_every=0 data._target_=benchmarks.slow_disk.SlowImages data.workers=0,2,4,8

On two busy cores, perf/train_seconds was 17.9, 8.6, 4.7 and 4.4.
"""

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
