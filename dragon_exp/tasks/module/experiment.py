"""The run's LightningModule, when it wraps a user's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

from lightning.pytorch import Callback
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dragon_exp.parallel.base import Strategy
from dragon_exp.step.gradients import MicroBatch
from dragon_exp.tasks.module.hooks import MetricStates, ModuleHooks
from dragon_exp.tasks.module.log import Key, metric_restorer
from dragon_exp.tasks.module.task import ModuleTask
from dragon_exp.training.joined_batch import JoinedBatch
from dragon_exp.training.metric_log import Weighted, reduced
from dragon_exp.training.module import Experiment


class ModuleExperiment(Experiment):
    """Tells the task which batch it has, and moves what the module logs into the run's rows."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._task = cast(ModuleTask, self.objective.task)

    @staticmethod
    def add_callbacks(strategy: Strategy, custom: Sequence[Callback]) -> list[Callback]:
        task, model = cast(ModuleTask, strategy.objective.task), strategy.objective.model
        return [MetricStates(task, strategy), *custom, ModuleHooks(task, model)]

    def __setattr__(self, name: str, value: Any) -> None:
        """Callbacks may set the attributes of the user's module, such as the weight of a loss."""
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not is_own and "_task" in vars(self) and hasattr(self.model, name):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def setup(self, stage: str) -> None:
        cast(Any, self.model.trainer).connect(self.trainer)
        if own := self.own_schedule:  # for `self.lr_schedulers()`; Lightning does not step them
            self.strategy.lr_scheduler_configs = own.configs

    def training_step(self, batches: Sequence[MicroBatch]) -> Any:
        """Returns the step's loss, and the other entries of `training_step`'s dict."""
        task, rows = self._task, self.batches.micro_batch_size
        task.start_batch(self.step - self.epochs.steps(self.epochs.at(self.step)).start, rows)
        with self._recording_passes(len(batches)) as outputs:
            loss = super().training_step(batches)
        values = self._named(task.training_log.take(self.strategy.ranks.all_gather))
        for key, (value, weight) in values.items():
            if key.of_epoch:
                so_far = self.metric_log.over_epoch.get(key.name, (0.0, 0.0))
                self.metric_log.over_epoch[key.name] = reduced(
                    key.reduce_fx, [so_far, (value, weight)]
                )
            else:
                self.metric_log.record(self.trainer, {key.name: value})
        return _joined(outputs, rows) | {"loss": loss}

    @contextmanager
    def _recording_passes(self, count: int) -> Iterator[list[Any]]:
        """Yields the passes' outputs. When fp16 repeats the passes, the first attempt is undone."""
        outputs: list[Any] = []
        undo = metric_restorer(self.model) if self.objective.precision == "fp16" else None

        def before_pass(*_: Any) -> None:
            if undo and len(outputs) == count:
                outputs.clear()
                self._task.training_log.entries.clear()
                undo()

        with (
            self.objective.register_forward_pre_hook(before_pass),
            self.objective.register_forward_hook(lambda *_: outputs.append(self._task.output)),
        ):
            yield outputs

    def validation_step(self, batch: Any) -> Any:
        self._task.start_batch(self._validation_rounds, self._item.rows)
        super().validation_step(batch)
        return self._task.output

    def finish_validation(self) -> None:
        log = self._task.validation_log
        values = self._named(log.take(self.strategy.ranks.all_gather) | log.compute(self.model))
        self.metric_log.record_reduced(self.trainer, {key.name: x for key, x in values.items()})
        super().finish_validation()

    def finish_epoch(self) -> None:
        values = self._named(self._task.training_log.compute(self.model))
        self.metric_log.over_epoch |= {key.name: value for key, value in values.items()}
        super().finish_epoch()

    def _named(self, values: dict[Key, Weighted]) -> dict[Key, Weighted]:
        """Tell the run's log where these values are shown."""
        self.metric_log.on_bar |= {key.name for key in values if key.prog_bar}
        self.metric_log.unwritten |= {key.name for key in values if not key.logger}
        return values


def _joined(outputs: list[Any], rows: int) -> dict[str, Any]:
    """The passes' dicts as one: each entry is concatenated by rows, or else a list."""
    dicts = [tree_map_only(Tensor, Tensor.detach, x) for x in outputs if isinstance(x, Mapping)]
    names = dict.fromkeys(name for each in dicts for name in each)
    return {
        name: JoinedBatch([MicroBatch(x[name]) for x in dicts if name in x], rows).batch
        for name in names
    }
