"""Batches from a map-style dataset, in the run's order."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import IterableDataset, default_collate

from dragon_exp.config.custom import CustomData
from dragon_exp.data.order import locate
from dragon_exp.errors import UsageError
from dragon_exp.seeds import derive_seed, seed_generators

_SAMPLED = 64  # items that a fingerprint reads


def is_map_style(items: object) -> bool:
    is_stream = isinstance(items, IterableDataset)  # which inherits a __getitem__ that raises
    return not is_stream and hasattr(items, "__len__") and hasattr(items, "__getitem__")


def read_item(items: Any, index: int, *seed_parts: int) -> Any:
    seed_generators(derive_seed("item", index, *seed_parts))  # for random augmentations
    return items[index]


def sampled_items(items: Any) -> Iterator[Any]:
    """Evenly spaced items, for a fingerprint."""
    return (read_item(items, at) for at in range(0, len(items), -(-len(items) // _SAMPLED)))


class MappedDataset:
    """Trains on a seeded permutation of the items, and holds the last ones out."""

    def __init__(self, items: Any, config: CustomData, seed: int) -> None:
        self.items, self.seed, self.batch_size = items, seed, config.batch_size
        self.collate: Callable[[list[Any]], Any] = default_collate
        self.training_rows = self._count_training_rows(config)
        self.validation_rows = len(items) - self.training_rows
        self.vocab_size = getattr(items, "vocab_size", None)
        self.tokenizer = getattr(items, "tokenizer", None)
        self.fingerprint: str = getattr(items, "fingerprint", None) or self._sample_digest()

    def _count_training_rows(self, config: CustomData) -> int:
        rows = int((1 - config.val_fraction) * len(self.items))
        if rows == 0:
            raise UsageError(
                f"{config._target_} has {len(self.items)} items, which leaves none to train on. "
                "Give more, or lower data.val_fraction."
            )
        return rows

    def batch(self, step: int, rows: range) -> Any:
        draws = [step * self.batch_size + row for row in rows]
        places = [locate(self.seed, self.training_rows, draw) for draw in draws]
        return self.collate([read_item(self.items, at, self.seed, epoch) for epoch, at in places])

    def validation_batch(self, rows: range) -> Any:
        return self.collate([read_item(self.items, self.training_rows + row) for row in rows])

    def _sample_digest(self) -> str:
        digest = hashlib.sha256(str(len(self.items)).encode())
        for item in sampled_items(self.items):
            values = apply_to_collection(default_collate([item]), torch.Tensor, torch.Tensor.tolist)
            digest.update(repr(values).encode())
        return digest.hexdigest()[:32]
