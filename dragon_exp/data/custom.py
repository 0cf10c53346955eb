"""`data=custom`: a user's own `Dataset`, or a map-style torch dataset."""

import hashlib
from typing import Any, cast

import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import IterableDataset, default_collate

from dragon_exp.config.custom import CustomData
from dragon_exp.config.instantiate import instantiate
from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.order import locate
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import derive_seed, seed_generators

_SAMPLED = 64  # items that the fingerprint reads


def build_custom_dataset(config: Config, source: StoredModel | None) -> Dataset:
    data = cast(CustomData, config.data)
    seed_generators(config.seed)
    made = instantiate(data, "data", seed=config.seed, batch_size=data.batch_size)
    if isinstance(made, Dataset):
        if data.val_fraction != CustomData().val_fraction:
            raise UsageError(f"{data._target_} has its own validation. Remove data.val_fraction.")
        if made.validation_rows < 1:
            raise UsageError(f"{data._target_} must have at least one validation row.")
        return made
    is_stream = isinstance(made, IterableDataset)  # which inherits a __getitem__ that raises
    if not is_stream and hasattr(made, "__len__") and hasattr(made, "__getitem__"):
        return MappedDataset(made, data, config.seed)
    raise UsageError(
        f"{data._target_} is neither a dragon_exp.Dataset nor a map-style torch dataset. Give it "
        "__len__ and __getitem__, or batch, validation_batch, validation_rows and fingerprint."
    )


class MappedDataset:
    """Trains on a seeded permutation of the items, and holds the last ones out."""

    def __init__(self, items: Any, config: CustomData, seed: int) -> None:
        self.items, self.seed, self.batch_size = items, seed, config.batch_size
        self.training_rows = int((1 - config.val_fraction) * len(items))
        self.validation_rows = len(items) - self.training_rows
        if self.training_rows == 0:
            raise UsageError(
                f"{config._target_} has {len(items)} items, which leaves none to train on. "
                "Give more, or lower data.val_fraction."
            )
        self.vocab_size = getattr(items, "vocab_size", None)
        self.tokenizer = getattr(items, "tokenizer", None)
        self.fingerprint: str = getattr(items, "fingerprint", None) or self._sample_digest()

    def batch(self, step: int, rows: range) -> Any:
        draws = [step * self.batch_size + row for row in rows]
        places = [locate(self.seed, self.training_rows, draw) for draw in draws]
        return default_collate([self._item(index, self.seed, epoch) for epoch, index in places])

    def validation_batch(self, rows: range) -> Any:
        return default_collate([self._item(self.training_rows + row) for row in rows])

    def _item(self, index: int, *seed_parts: int) -> Any:
        seed_generators(derive_seed("item", index, *seed_parts))  # for random augmentations
        return self.items[index]

    def _sample_digest(self) -> str:
        digest = hashlib.sha256(str(len(self.items)).encode())
        for index in range(0, len(self.items), -(-len(self.items) // _SAMPLED)):
            item = default_collate([self._item(index)])
            digest.update(
                repr(apply_to_collection(item, torch.Tensor, torch.Tensor.tolist)).encode()
            )
        return digest.hexdigest()[:32]
