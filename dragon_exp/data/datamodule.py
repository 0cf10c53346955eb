"""A LightningDataModule's data sets and `collate_fn`, read in the run's order."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from filelock import FileLock
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from dragon_exp.config.custom import CustomData
from dragon_exp.config.schema import Config
from dragon_exp.data.mapped import MappedDataset, is_map_style, read_item, sampled_items
from dragon_exp.data.reading.sources import cache_folder
from dragon_exp.errors import UsageError
from dragon_exp.seeds import seed_generators

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_MOST_DEPTH = 8  # of nesting that the fingerprint follows in an item

_is_prepared = ContextVar("is_prepared", default=False)


def overrides(owner: object, hook: str) -> bool:
    """Whether a user has written this method. Lightning is installed under two names."""
    method = getattr(owner, hook, None)
    package = (getattr(method, "__module__", None) or "").partition(".")[0]
    is_inherited = hasattr(method, "__self__") and package in ("lightning", "pytorch_lightning")
    return method is not None and not is_inherited


@contextmanager
def already_prepared(is_prepared: bool = True) -> Iterator[None]:
    """Skip `prepare_data` in this block, since another process on this node has called it."""
    token = _is_prepared.set(is_prepared)
    try:
        yield
    finally:
        _is_prepared.reset(token)


def prepare_data(owner: Any, config: Config) -> None:
    """Call `prepare_data`. Launches on one machine take turns, so only the first downloads."""
    if overrides(owner, "prepare_data") and not _is_prepared.get():
        with FileLock(cache_folder(config.data) / "locks" / type(owner).__name__):
            owner.prepare_data()


class DataModuleDataset(MappedDataset):
    """Without a `val_dataloader`, the last data.val_fraction of the training set is held out."""

    def __init__(self, datamodule: Any, config: Config) -> None:
        self.datamodule, data = datamodule, cast(CustomData, config.data)
        self.name = data._target_
        self._check_hooks(config)
        # It describes all the data, whatever the layout. So it sees a Trainer with one process.
        datamodule.trainer = SimpleNamespace(
            world_size=1, global_rank=0, local_rank=0, is_global_zero=True, current_epoch=0
        )
        prepare_data(datamodule, config)
        seed_generators(config.seed)  # for random_split, whether or not prepare_data drew any
        datamodule.setup(stage="fit")
        self.loader, items = self._open("train_dataloader")
        self.val_loader, self.val_items = None, None
        if overrides(datamodule, "val_dataloader"):
            self.val_loader, self.val_items = self._open("val_dataloader")
            if data.val_fraction != CustomData().val_fraction:
                raise UsageError(f"{self.name} has a val_dataloader. Remove data.val_fraction.")
        super().__init__(items, data, config.seed)
        self.collate = self.loader.collate_fn
        if self.val_items is not None:
            self.validation_rows = len(self.val_items)
        self.default_workers = self.loader.num_workers
        self.worker_init_fn = self.loader.worker_init_fn
        for name in ("vocab_size", "fingerprint"):
            setattr(self, name, getattr(datamodule, name, None) or getattr(self, name))
        self.tokenizer = None  # a data set's attribute of that name is not one of our tokenizers

    def _check_hooks(self, config: Config) -> None:
        for hook in TRANSFER_HOOKS:
            if overrides(self.datamodule, hook) and not config.task.calls_hooks:
                raise UsageError(
                    f"{self.name} has {hook}, which only task=module calls. Use that task, or "
                    "do that work in collate_fn."
                )
        if not isinstance(self.datamodule, torch.nn.Module) and self.datamodule.state_dict():
            raise UsageError(
                f"{self.name} has a state_dict, which is not saved: a batch depends only on the "
                "config and the step. Remove that method, since the order resumes without it."
            )

    def _open(self, method: str) -> tuple[DataLoader[Any], Any]:
        """The loader that `method` returns, and the items that it would read."""
        loader, source = getattr(self.datamodule, method)(), f"The {method} of {self.name}"
        if isinstance(loader, list | tuple) and len(loader) == 1:
            [loader] = loader
        if not isinstance(loader, DataLoader):
            raise UsageError(
                f"{source} must return one torch DataLoader, not a {type(loader).__name__}. "
                "Join several data sets with ConcatDataset."
            )
        items, sampler = cast(Any, loader.dataset), loader.sampler
        if not is_map_style(items):
            raise UsageError(
                f"{source} reads an iterable data set, in which a resumed run could not find its "
                "place. Give the data set __len__ and __getitem__."
            )
        if type(loader.batch_sampler) is not BatchSampler or loader.batch_size is None:
            raise UsageError(
                f"{source} makes its own batches, and here data.batch_size does. Give the "
                "DataLoader a batch_size, and no batch_sampler."
            )
        if not len(items) or not len(cast(Any, sampler)):
            raise UsageError(f"{source} has no items. Check its files.")
        if type(sampler) is SubsetRandomSampler:
            items = Subset(items, [int(index) for index in sampler.indices])
        elif not _takes_each_once(sampler, len(items)):
            raise UsageError(
                f"{source} has a {type(sampler).__name__}, and here an epoch is a seeded "
                "permutation of the items. Remove the sampler, and pick or repeat items with "
                "torch.utils.data.Subset."
            )
        return loader, items

    def _count_training_rows(self, config: CustomData) -> int:
        return super()._count_training_rows(config) if self.val_items is None else len(self.items)

    def validation_batch(self, rows: range) -> Any:
        if self.val_loader is None:
            return super().validation_batch(rows)
        return self.val_loader.collate_fn([read_item(self.val_items, row) for row in rows])

    def _sample_digest(self) -> str:
        digest = hashlib.sha256()
        for items in (each for each in (self.items, self.val_items) if each is not None):
            digest.update(str(len(items)).encode())
            for item in sampled_items(items):
                for part in _contents(item):
                    digest.update(part)
        return digest.hexdigest()[:32]

    def spec_entries(self) -> dict[str, Any]:
        return {"train_items": self.training_rows, "val_items": self.validation_rows}

    def summary_line(self) -> str:
        line = f"{self.training_rows:,} items to train on, {self.validation_rows:,} to validate on"
        if self.loader.batch_size != self.batch_size:
            line += (
                f". A step has data.batch_size={self.batch_size} rows, not the DataLoader's "
                f"{self.loader.batch_size}"
            )
        return line

    def end_run(self, error: BaseException | None) -> None:
        if error is None:
            self.datamodule.teardown(stage="fit")
        elif hasattr(self.datamodule, "on_exception"):
            self.datamodule.on_exception(error)


def _takes_each_once(sampler: Any, size: int) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == size
    return type(sampler) in (SequentialSampler, DistributedSampler)


def _contents(item: Any, depth: int = 0) -> Iterator[bytes]:
    """The values in an item. Unlike its `repr`, they are whole and have no memory addresses."""
    if isinstance(item, torch.Tensor):
        yield item.detach().cpu().to_dense().flatten().clone().view(torch.uint8).numpy().tobytes()
    elif isinstance(item, str | bytes | int | float):
        yield repr(item).encode()
    elif hasattr(item, "__array_interface__"):  # NumPy's arrays, and Pillow's images
        array = np.asarray(item)
        yield from _contents(array.tolist(), depth) if array.dtype.hasobject else [array.tobytes()]
    elif depth < _MOST_DEPTH:
        if not isinstance(item, Mapping | list | tuple):
            item = getattr(item, "__dict__", ())
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _contents(part, depth + 1)
