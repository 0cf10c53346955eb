"""What training asks of data."""

from typing import Any, Protocol, runtime_checkable

IGNORE = -100  # a target that is masked from the loss


@runtime_checkable
class Dataset(Protocol):
    """Batches by address, so that any rank finds any rows of any step without replaying others.

    A batch is a tensor, or tuples, lists and dicts of them, with rows first. Optional attributes:
    `vocab_size`, which goes to the model; `tokenizer`, for samples; and `validation_bytes`, the
    length of the validation targets as text, for bits per byte.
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
