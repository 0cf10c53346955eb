"""Which steps belong to which epoch."""

from dataclasses import dataclass

from dragon_exp.config.schema import Config


@dataclass(frozen=True)
class Epochs:
    """A step belongs to the epoch of its first row, so epochs may differ in length by a step."""

    rows: int
    batch_size: int

    @classmethod
    def of_run(cls, config: Config, dataset: object) -> "Epochs":
        """The run is one epoch if it reads no row twice, or the dataset has no `training_rows`."""
        batch_size = config.data.batch_size
        read = config.trainer.max_steps * batch_size
        rows = getattr(dataset, "training_rows", None) or read
        return cls(min(max(rows, batch_size), read), batch_size)

    def at(self, step: int) -> int:
        """The epoch of the update that follows `step` completed ones."""
        return step * self.batch_size // self.rows

    def steps(self, epoch: int) -> range:
        """The steps at which `at` gives this epoch."""
        return range(*(-(-each * self.rows // self.batch_size) for each in (epoch, epoch + 1)))
