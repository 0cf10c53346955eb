"""Read batches ahead of the step, in the worker processes of a torch `DataLoader`."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Generator, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from dragon_exp.config.schema import DataConfig
from dragon_exp.data.contracts import Dataset, InParts, ReadsInTwoParts
from dragon_exp.errors import RunError, UsageError
from dragon_exp.signals import STOP_SIGNALS

# Each tensor from a worker keeps a file open. This bounds how many batches do.
_MOST_OPEN = 16


class Request(NamedTuple):
    step: int | None  # None asks for validation rows
    rows: range
    part: str = ""  # of the validation set


def validation_parts(dataset: object) -> Mapping[str, Any]:
    """The validation set's parts by name. A set that is in one piece has an empty name."""
    return (dataset.validation_parts if isinstance(dataset, InParts) else {}) or {"": dataset}


def worker_count(config: DataConfig, dataset: Dataset) -> int:
    return getattr(dataset, "default_workers", 0) if config.workers is None else config.workers


def read_batches(
    dataset: Dataset, requests: Iterable[Request], workers: int, at_once: int = 1
) -> Generator[Any, None, None]:
    """A batch for each request, in order. The caller holds `at_once` of them at a time.

    A batch depends only on its request, so it does not matter which process reads it.
    """
    if not workers:
        yield from map(partial(_whole_batch, dataset), requests)
        return
    with warnings.catch_warnings():  # reading may wait for a disk, so cores are no limit
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Reader(dataset),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, dataset),
            # A forked worker shares the data. Any other kind gets a pickled copy.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # or it would draw from the global one
            prefetch_factor=max(2, min(at_once, _MOST_OPEN) // workers),
        )
        batches = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, UsageError | RunError):
                raise batch
            if at_once > _MOST_OPEN:
                batch = tree_map_only(Tensor, Tensor.clone, batch)
            yield dataset.finish_batch(batch) if isinstance(dataset, ReadsInTwoParts) else batch
    finally:
        del batches  # this ends the workers, even while a traceback holds this frame


def _whole_batch(dataset: Dataset, request: Request) -> Any:
    step, rows, part = request
    if step is None:
        return validation_parts(dataset)[part].validation_batch(rows)
    return dataset.batch(step, rows)


class _Reader(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitem__(self, request: Request) -> Any:
        """Errors are returned. The traceback of a raised one would keep the workers alive."""
        try:
            if isinstance(self.dataset, ReadsInTwoParts):
                return self.dataset.start_batch(request.step, request.rows)
            return _whole_batch(self.dataset, request)
        except (UsageError, RunError) as error:
            return error
        except Exception:
            return RunError(f"A worker process failed to read a batch.\n{traceback.format_exc()}")


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(dataset: Dataset, index: int) -> None:
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_obey_only_parent, daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if start := getattr(dataset, "worker_init_fn", None):
        start(index)


def _obey_only_parent() -> None:
    """SLURM signals every process, and the run must not lose a worker before it has saved."""
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)


def _exit_with_parent() -> None:
    """torch takes 5 seconds to notice, and a forked worker holds the lock on the run's folder."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
