"""The protocols that a task implements."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch import Tensor, nn

from dragon_exp.config.layout import Layout

Number = Tensor | float
Metric = Number | tuple[Number, Number]  # a sum over the loss's count, or (sum, its own count)
# (loss_sum, count), or (loss_sum, count, metrics)
Loss = tuple[Tensor, Number] | tuple[Tensor, Number, Mapping[str, Metric]]
T = TypeVar("T")


@runtime_checkable
class Task(Protocol):
    """An objective. One with `state_dict` and `load_state_dict` is saved in checkpoints."""

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        """The loss summed over a micro-batch's targets, and how many there are.

        The step divides by the global count, so the result does not depend on how rows are split.
        `model.training` is false in validation.
        """


@runtime_checkable
class PipelineTask(Task, Protocol):
    """A task whose loss is `score(model(inputs(batch)), batch)`, which a pipeline can split."""

    def inputs(self, batch: Any) -> Tensor:
        """The model's input."""

    def score(self, outputs: Tensor, batch: Any) -> Loss:
        """The loss of the model's output."""


@runtime_checkable
class PassesOptions(Protocol):
    """A built-in `PipelineTask` that gives the model more than its input."""

    def model_options(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Arguments, by name, of the model's `forward` and `stages`."""


class Host(Protocol):
    """What a task may ask of the layout between steps. Every rank must make the same calls."""

    @property
    def rows(self) -> range:
        """This rank's rows of the global batch."""

    def run_model(self, work: Callable[[nn.Module], T]) -> T:
        """`work(model)` in eval mode and the run's precision, without gradients.

        Layouts that gather weights layer by layer need as many passes on every rank. A pipeline
        has no whole model to offer.
        """

    def gather_rows(self, value: T) -> list[T]:
        """One `value` from each data-parallel replica, in the order of their rows."""


@runtime_checkable
class Preparing(Task, Protocol):
    """A task with work to do before a step's passes, such as sampling from the model."""

    def prepare_step(self, step: int, batches: list[Any], host: Host) -> list[Any]:
        """Turn this rank's micro-batches into the batches that `loss` gets.

        Return the same number of batches for each micro-batch, in order. This method is never
        captured.
        """


@runtime_checkable
class Committing(Task, Protocol):
    """A task that carries state from step to step.

    A step's passes may run more than once, as after an fp16 overflow. So `loss` only sets the new
    state aside, and `commit_step` adopts it.
    """

    def commit_step(self) -> None:
        """Called once a step, after the update. It is part of a captured step."""


@runtime_checkable
class ChecksModel(Protocol):
    """A built-in task that must see the built model to know whether it can train it."""

    def check_model(self, model: nn.Module, layout: Layout) -> None:
        """Raise `UsageError` before the launch, if the task cannot train this model."""


@runtime_checkable
class Evaluating(Protocol):
    """A built-in task with work to do around the validation batches of `eval`."""

    def evaluate(
        self, model: nn.Module, items: Iterable[T], metrics: dict[str, float]
    ) -> Iterator[T]:
        """Pass each of `items` on, to be run. After the last, add to `metrics`."""
