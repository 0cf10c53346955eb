"""The rows that a rank reads. One Lightning batch is a rank's share of one whole step."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from dragon_exp.data.contracts import Dataset
from dragon_exp.data.workers import Request, read_batches, validation_parts
from dragon_exp.kernels.dropout import row_keys
from dragon_exp.step.contracts import Host, Preparing, Task
from dragon_exp.step.gradients import OWN_COUNT, MicroBatch, Sums, means


class ValidationBatch(NamedTuple):
    batch: MicroBatch
    first_row: int
    rows: int  # 0 for a dummy row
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
    workers: int = 0

    def training(self, step: int) -> list[MicroBatch]:
        """One step's micro-batches, read in this process."""
        return next(replace(self, workers=0).steps(range(step, step + 1)))

    def steps(self, steps: range) -> Generator[list[MicroBatch], None, None]:
        share, size = self.batch_size // self.ranks, self.micro_batch_size
        starts = range(self.rank * share, (self.rank + 1) * share, size)
        parts = [range(start, start + size) for start in starts]
        requests = (Request(step, rows) for step in steps for rows in parts)
        with closing(read_batches(self.dataset, requests, self.workers, len(parts))) as read:
            for step in steps:
                yield [
                    MicroBatch(next(read), row_keys(self.seed, step, rows) if self.keyed else None)
                    for rows in parts
                ]

    @cached_property
    def validation_rounds(self) -> int:
        return sum(map(self._rounds, validation_parts(self.dataset).values()))

    def _rounds(self, part: Dataset) -> int:
        return -(-part.validation_rows // (self.micro_batch_size * self.ranks))

    def validation(self) -> Iterator[ValidationBatch]:
        """Deal out the rows. Passes are collective, so a rank with none left runs a dummy row."""
        size = self.micro_batch_size
        shares = [
            (name, range(start, min(start + size, part.validation_rows)))
            for name, part in validation_parts(self.dataset).items()
            for turn in range(self._rounds(part))
            for start in [(turn * self.ranks + self.rank) * size]
        ]
        requests = (Request(None, rows or range(1), name) for name, rows in shares)
        with closing(read_batches(self.dataset, requests, self.workers)) as read:
            for name, rows in shares:
                yield ValidationBatch(MicroBatch(next(read)), rows.start, len(rows), name)


class StepReader:
    """Reads consecutive steps, so that one set of workers serves every epoch."""

    def __init__(self, batches: Batches, end: int) -> None:
        self._batches, self._end = batches, end
        self._ahead: Generator[list[MicroBatch], None, None] | None = None
        self._next_step = 0

    def read(self, step: int) -> list[MicroBatch]:
        if self._ahead is None or step != self._next_step:
            self.close()
            self._ahead = self._batches.steps(range(step, self._end))
        self._next_step = step + 1
        return next(self._ahead)

    def close(self) -> None:
        """End the workers."""
        if self._ahead:
            self._ahead.close()

    def __deepcopy__(self, memo: object) -> "StepReader":
        return self  # callbacks copy the module that holds it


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
    for name, part in validation_parts(dataset).items():
        if size := name and getattr(part, "validation_bytes", None):
            metrics[f"val/{name}/bits_per_byte"] = sums[f"{name}/loss"] / math.log(2) / size
    return metrics
