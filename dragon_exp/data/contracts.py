"""The protocols that a dataset implements."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

IGNORE = -100  # a target that is masked from the loss
STARTS = "document_starts"  # in a batch: bool [B, T], true at the first token of each document


def starts_of(batch: Any) -> dict[str, Any]:
    """The model's `starts` argument by name, or nothing if the batch's documents see each other."""
    return {"starts": batch[STARTS]} if isinstance(batch, Mapping) and STARTS in batch else {}


@runtime_checkable
class Dataset(Protocol):
    """Random access to batches: any rank can get any rows of any step without replaying others.

    A batch is a tensor, or tuples, lists and dicts of them, with rows first. Optional attributes:
    `vocab_size`, which goes to the model; `tokenizer`, for samples; `training_rows`, the rows in
    an epoch, for trainer.max_epochs; and `validation_bytes`, the length of the validation targets
    as text, for bits per byte.
    """

    @property
    def fingerprint(self) -> str:
        """Changes when the data does. A run refuses to continue on other data."""

    @property
    def validation_rows(self) -> int:
        """How many rows validation reads; at least 1."""

    def batch(self, step: int, rows: range) -> Any:
        """These rows of the global batch that follows `step` completed updates."""

    def validation_batch(self, rows: range) -> Any:
        """These rows of the validation set."""


# The built-in datasets offer these as well.


@runtime_checkable
class Described(Protocol):
    def spec_entries(self) -> dict[str, Any]:
        """The dataset's sizes, for spec.json."""

    def summary_line(self) -> str:
        """The dataset's sizes in one line, printed when a run starts."""


@runtime_checkable
class InParts(Protocol):
    """A validation set of named parts, each of which also gets a loss of its own."""

    @property
    def validation_parts(self) -> Mapping[str, Any]:
        """Each part has `validation_rows` and `validation_batch`, as a `Dataset` does."""


@runtime_checkable
class Cached(Protocol):
    def prepare_cache(self, accelerator: str) -> dict[str, Any]:
        """Fill the cache now. Returns entries for the report of `prepare`."""


@runtime_checkable
class ChecksSources(Protocol):
    def check_sources(self) -> None:
        """Before a launch, refuse files that would fail only once training reads them."""


@runtime_checkable
class ReadsInTwoParts(Protocol):
    """A dataset whose batches need the rank's device, which a worker process cannot use."""

    def start_batch(self, step: int | None, rows: range) -> Any:
        """The part that a worker does. A `step` of None asks for validation rows."""

    def finish_batch(self, started: Any) -> Any:
        """The rest, in the training process."""


@runtime_checkable
class EndsWithRun(Protocol):
    def end_run(self, error: BaseException | None) -> None:
        """Called on each rank when training has ended, stopped or failed."""
