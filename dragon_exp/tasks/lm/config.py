"""Schema and checks of `callbacks=neurons`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dragon_exp.config.fields import Node, execution
from dragon_exp.data.config import DragonConfig
from dragon_exp.errors import UsageError

if TYPE_CHECKING:
    from dragon_exp.config.schema import Config


@dataclass
class NeuronsConfig(Node):
    name: str = "neurons"
    every: int | None = execution(
        None, "Steps between reports, besides the last; null is each row of metrics.", least=1
    )


def check(config: "Config") -> None:
    nodes = {k: v for k, v in config.callbacks.items() if isinstance(v, NeuronsConfig)}
    if len(nodes) > 1:
        raise UsageError(f"The callbacks {', '.join(nodes)} log the same metrics. Keep one.")
    for name, node in nodes.items():
        if not isinstance(config.model, DragonConfig):
            raise UsageError(
                f"callbacks.{name} reads Dragon's neurons, and the model is {config.model.name}. "
                "Remove the callback, or choose a Dragon."
            )
        if config.task.name not in ("lm", "lm_stream"):
            raise UsageError(
                f"callbacks.{name} reads the training windows of task=lm or lm_stream, and the "
                f"task is {config.task.name}. Remove the callback."
            )
        if node.every and node.every % config.trainer.log_every:
            raise UsageError(
                f"callbacks.{name}.every ({node.every}) must be a multiple of trainer.log_every "
                f"({config.trainer.log_every}), since only those steps have a row. Change either."
            )
