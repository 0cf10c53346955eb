"""`task=custom`: a user's own objective."""

from typing import cast

from torch import nn

from dragon_exp.config.custom import Custom
from dragon_exp.config.instantiate import instantiate
from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.errors import UsageError
from dragon_exp.step.contracts import Task


def build_custom_task(config: Config, dataset: Dataset) -> Task:
    task = instantiate(cast(Custom, config.task), "task")
    if not isinstance(task, Task):
        raise UsageError(f"The task {type(task).__name__} needs a method loss(model, batch).")
    if isinstance(task, nn.Module) and any(p.requires_grad for p in task.parameters()):
        raise UsageError(
            "A task's parameters are not trained. Freeze them, or move them to the model."
        )
    return task
