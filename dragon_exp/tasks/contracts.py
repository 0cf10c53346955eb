"""What training asks of an objective."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

Number = Tensor | float
# (loss_sum, count), or (loss_sum, count, metrics) with each metric a sum over the same count
Loss = tuple[Tensor, Number] | tuple[Tensor, Number, Mapping[str, Number]]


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
        """What the model reads."""

    def score(self, outputs: Tensor, batch: Any) -> Loss:
        """The loss of what the model wrote."""
