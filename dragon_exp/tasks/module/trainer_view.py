"""What a user's LightningModule finds as `self.trainer`."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.optim import SGD

from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.errors import UsageError
from dragon_exp.lightning_internals import read_optimizers
from dragon_exp.training.epochs import Epochs


class TrainerView:
    """The run's Trainer, with the user's module and data. Without a Trainer it knows a few facts.

    There is none in `setup` and `configure_optimizers`, nor for `eval`, `plan` and memory probes.
    """

    datamodule: Any
    model: Any
    epochs: Epochs | None  # None if the data does not say how long an epoch is
    _facts: dict[str, Any]
    _trainer: Trainer | None

    def __init__(self, config: Config, model: nn.Module, dataset: Dataset) -> None:
        # Not trainer.max_steps, which may be raised later: a run keeps its schedule.
        steps = config.schedule.total_steps or config.trainer.max_steps
        rows, batch_size = getattr(dataset, "training_rows", None), config.data.batch_size
        epochs = Epochs(max(rows, batch_size), batch_size) if rows else None
        facts: dict[str, Any] = {
            "max_steps": steps,
            "estimated_stepping_batches": steps,
            "max_epochs": epochs.at(steps - 1) + 1 if epochs else 1,
            "num_training_batches": len(epochs.steps(0)) if epochs else steps,
            **dict.fromkeys(("current_epoch", "global_step", "global_rank", "local_rank"), 0),
            # A batch here is a whole step, whatever the layout.
            **dict.fromkeys(("world_size", "num_devices", "num_nodes"), 1),
            "accumulate_grad_batches": 1,
            "is_global_zero": True,
            **dict.fromkeys(("training", "validating", "sanity_checking", "testing"), False),
            **dict.fromkeys(("logger", "progress_bar_callback")),
            "loggers": [],
            "callback_metrics": {},
        }
        datamodule = getattr(dataset, "datamodule", None)
        vars(self).update(datamodule=datamodule, model=model, lightning_module=model)
        vars(self).update(epochs=epochs, _facts=facts, _trainer=None)
        vars(self).update(_uses_own_optimizer=bool(config.optimizer.adopts_model))

    def connect(self, trainer: Trainer) -> None:
        vars(self)["_trainer"] = trainer

    def enter_step(self, is_training: bool) -> None:
        """Batch transfer hooks ask the Trainer which kind of batch they have."""
        state = {"training": is_training, "validating": not is_training}
        self._facts.update(state)
        if self._trainer is None and "optimizers" not in self._facts:
            self._lend_optimizer()
        if self.datamodule is not None and self.datamodule.trainer is not self:
            counters = {name: getattr(self, name) for name in ("current_epoch", "global_step")}
            vars(self.datamodule.trainer).update(state | counters)

    def _lend_optimizer(self) -> None:
        """Steps often log the learning rate. Without a Trainer, they get an optimizer to read."""
        strategy, model = SingleDeviceStrategy(), self.model
        own = model.configure_optimizers() if self._uses_own_optimizer else None
        strategy.optimizers, schedulers = read_optimizers(own or SGD(model.parameters()))
        self._facts.update(
            strategy=strategy, optimizers=strategy.optimizers, lr_scheduler_configs=schedulers
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and vars(self).get("_trainer") is None:
            raise AttributeError(name)
        if self._trainer is not None:
            return getattr(self._trainer, name)
        if name not in self._facts:
            raise UsageError(
                f"self.trainer.{name} exists only while a run trains. Before that, and in `eval`, "
                f"the Trainer has: datamodule, model, {', '.join(self._facts)}."
            )
        return self._facts[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._trainer is None:
            self._facts[name] = value
        else:
            setattr(self._trainer, name, value)
