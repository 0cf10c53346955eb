"""Lightning's weight averaging, on the parts of the weights that each rank holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dragon_exp.lightning_internals import average_of
from dragon_exp.optim.optimizers import local
from dragon_exp.runs.console import log
from dragon_exp.training.callback_host import callbacks_of
from dragon_exp.training.callbacks.base import StepCallback
from dragon_exp.training.callbacks.config import SwaConfig
from dragon_exp.training.module import STATE_PREFIX, Experiment


class Shards(LightningModule):
    """A rank's parts of the weights, in the model's own memory. FSDP's model cannot be copied."""

    def __init__(self, module: Experiment) -> None:
        super().__init__()
        self.names: dict[str, str] = {}  # from a weight's name in the model to its name here
        for name, tensor in module.strategy.held_weights().items():
            if name in module.strategy.aliases:
                continue
            self.names[name], part = f"weight{len(self.names)}", local(tensor.detach())
            if name in module.strategy.parameters:
                self.register_parameter(self.names[name], nn.Parameter(part, requires_grad=False))
            else:
                self.register_buffer(self.names[name], part)

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device  # the host's, if they are offloaded


class ShardedAveraging(WeightAveraging):
    """Runs Lightning's callback on the `Shards`. Before its first update, nothing is swapped."""

    @property
    def has_started(self) -> bool:
        return bool(average_of(self).n_averaged)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        super().setup(trainer, Shards(pl_module), stage)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any, **kw: Any) -> None:
        shards = Shards(pl_module)
        super().on_train_batch_end(trainer, shards, *args, **kw)
        if pl_module.ends_epoch:  # ahead of the validation, which then scores what is saved
            super().on_train_epoch_end(trainer, shards)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """`on_train_batch_end` has already done this."""

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.swap(pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.swap(pl_module)

    def swap(self, module: Experiment) -> None:
        """Exchange the model's weights with the average."""
        if self.has_started:
            module.strategy.release()
            super().on_validation_epoch_start(module.trainer, Shards(module))

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.has_started:
            super().on_train_end(trainer, Shards(pl_module))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        """Put the average in the state dict. `Checkpoints` saves the trained weights beside it."""
        average, weights = average_of(self), checkpoint["state_dict"]
        checkpoint["averaging_state"] = {"n_averaged": int(average.n_averaged)}
        if self.has_started:
            for name, part in self._parts(pl_module):
                weights[STATE_PREFIX + name] = _sharded_like(weights[STATE_PREFIX + name], part)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        if "averaging_state" not in checkpoint:
            log.warning("The checkpoint has no averaged weights, so the average starts anew.")
            return
        average_of(self).n_averaged.fill_(checkpoint["averaging_state"]["n_averaged"])
        for name, part in self._parts(pl_module):
            part.copy_(local(checkpoint["state_dict"][STATE_PREFIX + name]))

    def _parts(self, module: Experiment) -> Iterator[tuple[str, Tensor]]:
        """This rank's part of each averaged weight, by its names in the model."""
        shards = cast(Shards, average_of(self).module)
        for name in module.strategy.held_weights():
            yield name, getattr(shards, shards.names[module.strategy.first_name(name)])


def _sharded_like(weight: Tensor, part: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return part
    mesh, placements = weight.device_mesh, weight.placements
    return DTensor.from_local(part, mesh, placements, shape=weight.shape, stride=weight.stride())


def use_shards(callback: WeightAveraging) -> None:
    """Put `ShardedAveraging` between the callback's class and `WeightAveraging`.

    A subclass's own hooks still get the module, and their `super()` calls reach ours.
    """
    own = type(callback)
    bases = (ShardedAveraging,) if own is WeightAveraging else (own, ShardedAveraging)
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__}  # for its state_key
    callback.__class__ = type(own.__name__, bases, names)


@contextmanager
def averaged_weights(module: Experiment) -> Iterator[None]:
    """Inside this block the model has its averaged weights, if the run has any."""
    averages = [each for each in callbacks_of(module.trainer) if isinstance(each, ShardedAveraging)]
    for average in averages:
        average.swap(module)
    try:
        yield
    finally:
        for average in averages:
            average.swap(module)


class Swa(ShardedAveraging, StepCallback):
    """Stochastic weight averaging: the equal mean of the weights after some of the steps."""

    state_key = "Swa"

    def __init__(self, name: str, config: SwaConfig) -> None:
        super().__init__()
        self.config = config

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        StepCallback.setup(self, trainer, pl_module, stage)
        super().setup(trainer, pl_module, stage)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        """A longer fork may start its average later than its parent did."""
        if pl_module.step >= self.config.first_step(pl_module.config):
            super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        if step_idx is None:
            return False
        since = step_idx + 1 - self.config.first_step(self.module.config)
        return since >= 0 and since % self.config.every == 0
