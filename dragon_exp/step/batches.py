"""The rows that a rank reads. One Lightning batch is a rank's share of one whole step."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dragon_exp.data.contracts import Dataset, InParts
from dragon_exp.kernels.dropout import row_keys
from dragon_exp.step.contracts import Host, Preparing, Task
from dragon_exp.step.gradients import OWN_COUNT, MicroBatch, Sums, means


class ValidationBatch(NamedTuple):
    batch: MicroBatch
    first_row: int
    counts: bool  # false for a dummy row
    part: str = ""  # its name, if the validation set has parts

    def by_part(self, sums: Sums) -> Sums:
        """The batch's sums, with its loss also as a metric of its part."""
        own = {f"{self.part}/loss": sums.loss, f"{self.part}/loss{OWN_COUNT}": sums.size}
        return sums._replace(metrics=sums.metrics | own) if self.part else sums


@dataclass(frozen=True)
class Batches:
    dataset: Dataset
    seed: int
    batch_size: int
    micro_batch_size: int
    rank: int = 0  # along the data axis
    ranks: int = 1
    keyed: bool = True  # whether the model needs dropout keys

    def training(self, step: int) -> list[MicroBatch]:
        share, size = self.batch_size // self.ranks, self.micro_batch_size
        starts = range(self.rank * share, (self.rank + 1) * share, size)
        return [
            MicroBatch(
                self.dataset.batch(step, rows),
                row_keys(self.seed, step, rows) if self.keyed else None,
            )
            for rows in (range(start, start + size) for start in starts)
        ]

    @cached_property
    def validation_rounds(self) -> int:
        return sum(map(self._rounds, (_parts(self.dataset) or {"": self.dataset}).values()))

    def _rounds(self, part: Dataset) -> int:
        return -(-part.validation_rows // (self.micro_batch_size * self.ranks))

    def validation(self) -> Iterator[ValidationBatch]:
        """Deal out the rows. Passes are collective, so a rank with none left runs a dummy row."""
        size = self.micro_batch_size
        for name, part in (_parts(self.dataset) or {"": self.dataset}).items():
            for turn in range(self._rounds(part)):
                start = (turn * self.ranks + self.rank) * size
                rows = range(start, min(start + size, part.validation_rows))
                data = part.validation_batch(rows or range(1))
                yield ValidationBatch(MicroBatch(data), start, bool(rows), name)


def _parts(dataset: object) -> Mapping[str, Any]:
    return dataset.validation_parts if isinstance(dataset, InParts) else {}


def passes_of(task: Task, step: int, batches: Sequence[MicroBatch], host: Host) -> list[MicroBatch]:
    """A step's passes, as the task prepares them. Each keeps its micro-batch's dropout keys."""
    if not isinstance(task, Preparing):
        return list(batches)
    passes = task.prepare_step(step, [batch.data for batch in batches], host)
    each = len(passes) // len(batches)
    return [batches[index // each]._replace(data=data) for index, data in enumerate(passes)]


@dataclass(frozen=True)
class Loader:
    """An iterable with a length, which Lightning can iterate more than once."""

    make: Callable[[], Iterator[object]]
    length: int

    def __iter__(self) -> Iterator[object]:
        return self.make()

    def __len__(self) -> int:
        return self.length


def validation_metrics(
    loss: float, count: float, sums: dict[str, float], dataset: object
) -> dict[str, float]:
    """Means, from sums over the whole validation set."""
    metrics = {f"val/{name}": x for name, x in means({"loss": loss, **sums}, count).items()}
    if size := getattr(dataset, "validation_bytes", None):
        metrics["val/bits_per_byte"] = loss / math.log(2) / size
    for name, part in _parts(dataset).items():
        if size := getattr(part, "validation_bytes", None):
            metrics[f"val/{name}/bits_per_byte"] = sums[f"{name}/loss"] / math.log(2) / size
    return metrics
