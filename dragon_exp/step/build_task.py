"""The task that a config names."""

from torch import nn

from dragon_exp.config.fields import Custom
from dragon_exp.config.instantiate import instantiate
from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.errors import UsageError
from dragon_exp.step.contracts import Task
from dragon_exp.tasks.completion import Completing
from dragon_exp.tasks.distill.dataset import ImageDataset
from dragon_exp.tasks.distill.task import Distillation
from dragon_exp.tasks.gdpo.examples import CompletionDataset, PromptDataset
from dragon_exp.tasks.gdpo.task import Gdpo
from dragon_exp.tasks.lm.task import LanguageModeling
from dragon_exp.tasks.stream.config import stream_of
from dragon_exp.tasks.stream.task import StreamedLanguageModeling


def build_task(config: Config, dataset: Dataset) -> Task:
    """Quick, since the checks before a launch call it too."""
    if isinstance(config.task, Custom):
        return _users_task(config.task)
    if isinstance(dataset, PromptDataset):
        return Gdpo(config, dataset.examples)
    if isinstance(dataset, CompletionDataset):
        return Completing()
    if isinstance(dataset, ImageDataset):
        return Distillation(dataset.teacher)
    return StreamedLanguageModeling(config, dataset) if stream_of(config) else LanguageModeling()


def _users_task(node: Custom) -> Task:
    task = instantiate(node, "task")
    if not isinstance(task, Task):
        raise UsageError(f"The task {type(task).__name__} needs a method loss(model, batch).")
    if isinstance(task, nn.Module) and any(p.requires_grad for p in task.parameters()):
        raise UsageError(
            "A task's parameters are not trained. Freeze them, or move them to the model."
        )
    return task
