"""`task=module`: the loss is that of a LightningModule's `training_step`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.datamodule import TRANSFER_HOOKS, overrides
from dragon_exp.errors import RunError, UsageError
from dragon_exp.lightning_internals import batch_value
from dragon_exp.step.batches import ValidationBatch
from dragon_exp.step.contracts import Loss
from dragon_exp.tasks.module.log import StageLog, leaving_metrics, logging_to, scalar

_LOSS_NAMES = ("val/loss", "val_loss")


class ModuleTask:
    """A step returns a mean, which is weighed by the micro-batch's rows."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.is_alone = config.parallel.name == "single"
        self.datamodule = getattr(dataset, "datamodule", None)
        self.training_log, self.validation_log = StageLog(True), StageLog(False)
        self.batch_idx, self.rows = 0, 1
        self.output: Any = None  # what the last step returned

    def check_model(self, model: nn.Module, layout: Layout) -> None:
        for name in ("training_step", "validation_step"):
            if "dataloader_iter" in inspect.signature(getattr(model, name)).parameters:
                raise UsageError(
                    f"{name} takes dataloader_iter, and here the run picks each step's rows. "
                    "Take (batch, batch_idx)."
                )

    def start_batch(self, batch_idx: int, rows: int) -> None:
        """Set the index and size of the next passes' batch. A dummy validation row has 0 `rows`."""
        self.batch_idx, self.rows = batch_idx, rows

    def loss(self, model: Any, batch: Any) -> Loss:
        is_training = torch.is_grad_enabled()  # a module may keep itself in eval mode
        model.trainer.enter_step(is_training)
        batch = self._transfer(model, batch)
        if is_training:
            mean = self._train(model, batch)
        else:
            with nullcontext() if self.rows else leaving_metrics(model):
                mean = self._validate(model, batch)
        if mean is None:
            return torch.zeros((), device=model.device, requires_grad=is_training), 0
        return mean.reshape(()).float() * max(1, self.rows), max(1, self.rows)

    def _transfer(self, model: Any, batch: Any) -> Any:
        """As in Lightning, the DataModule's hook wins over the module's."""
        for hook in TRANSFER_HOOKS:
            if owners := [each for each in (self.datamodule, model) if overrides(each, hook)]:
                device = [model.device] * (hook == "transfer_batch_to_device")
                batch = getattr(owners[0], hook)(batch, *device, 0)
        return batch

    def _train(self, model: Any, batch: Any) -> Tensor | None:
        with logging_to(model, partial(self.training_log.log, model, self.rows)):
            self.output = self._call(model.training_step, batch)
        mean = _loss_in(self.output)
        if mean is None and (self.output is not None or not self.is_alone):
            raise RunError(
                "training_step must return the loss: a tensor with one number, or a dict with that "
                "as 'loss'. With parallel=single it may also return None, to skip the batch."
            )
        return mean

    def _validate(self, model: Any, batch: Any) -> Tensor | None:
        """The loss that `validation_step` logs or returns, or else that of `training_step`."""
        logged: list[Any] = []

        def log(name: str, value: Any, *args: Any, **options: Any) -> None:
            self.validation_log.log(model, self.rows, name, value, *args, **options)
            if name in _LOSS_NAMES:
                logged.append(batch_value(value) if isinstance(value, Metric) else value)

        self.output = None
        if overrides(model, "validation_step"):
            with logging_to(model, log):
                self.output = self._call(model.validation_step, batch)
        if logged and logged[-1] is not None:
            return torch.as_tensor(logged[-1], device=model.device)
        if (mean := _loss_in(self.output)) is not None:
            return mean
        with leaving_metrics(model), logging_to(model, lambda *_, **__: None):
            return _loss_in(self._call(model.training_step, batch))

    def _call(self, step: Callable[..., Any], batch: Any) -> Any:
        """As in Lightning, a step need not take `batch_idx`."""
        parameters = inspect.signature(step).parameters.values()
        takes_index = len(parameters) > 1 or any(x.kind is x.VAR_POSITIONAL for x in parameters)
        return step(batch, self.batch_idx) if takes_index else step(batch)

    def call_hook(self, model: Any, name: str, log: Callable[..., None], *args: Any) -> Any:
        """Call a hook other than a step. `log` gets its values, with any Metric computed."""
        stage = self.validation_log if "validation" in name else self.training_log

        def log_number(name: str, value: Any, *args: Any, **options: Any) -> None:
            if isinstance(value, Metric):
                stage.use(model, name, value)
                value = value.compute()
            log(name, float(scalar(name, value)), *args, **options)

        with logging_to(model, log_number):
            return getattr(model, name)(*args)

    def evaluate(
        self, model: nn.Module, items: Iterable[ValidationBatch], metrics: dict[str, float]
    ) -> Iterator[ValidationBatch]:
        """For `eval`: pass `items` on between the hooks, and put what is logged in `metrics`."""
        rows_log = self.validation_log

        def record(name: str, value: float, *_: Any, **__: Any) -> None:
            metrics[name] = value

        for hook in ("on_validation_start", "on_validation_epoch_start"):
            self.call_hook(model, hook, record)
        for index, item in enumerate(items):
            self.start_batch(index, item.rows)
            log = partial(rows_log.log, model, item.rows)
            self.call_hook(model, "on_validation_batch_start", log, item.batch.data, index)
            yield item
            arguments = (self.output, item.batch.data, index)
            self.call_hook(model, "on_validation_batch_end", log, *arguments)
        values = rows_log.take(lambda own: [own]) | rows_log.compute(model)
        metrics |= {key.name: value for key, (value, _) in values.items() if key.logger}
        for hook in ("on_validation_epoch_end", "on_validation_end"):
            self.call_hook(model, hook, record)


def _loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 and loss.ndim < 2 else None
