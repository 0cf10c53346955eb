"""Every use of Lightning's private API. tests/test_lightning_internals.py fails when one moves."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.utilities.distributed import _sync_ddp_if_available
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.core.optimizer import (
    _configure_optimizers,
    _configure_schedulers_automatic_opt,
)
from lightning.pytorch.utilities.types import LRSchedulerConfig
from lightning_utilities import apply_to_collection
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel
from torchmetrics import Metric

sync_tensor = _sync_ddp_if_available


def leave_signals_alone(trainer: Trainer) -> None:
    """Turn off Lightning's SIGTERM handler, which raises, and reads a GPU flag at every step."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def pass_only_the_batch(trainer: Trainer) -> None:
    """Keep Lightning from inspecting `training_step`'s signature at every step."""
    trainer.fit_loop.epoch_loop._build_kwargs = lambda kwargs, batch, _: kwargs | {"batch": batch}  # type: ignore[method-assign, assignment]


def set_global_step(trainer: Trainer, step: int) -> None:
    """Set `trainer.global_step` for users' callbacks, since Lightning never sees an update."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step


def resume_at(trainer: Trainer, step: int, epoch: int, batch: int) -> None:
    """Set the counters that Lightning's own checkpoint would, `batch` batches into `epoch`."""
    epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop.batch_progress
    set_global_step(trainer, step)
    trainer.fit_loop.epoch_loop._batches_that_stepped = step
    batches.total.increment_by(step)
    batches.current.increment_by(batch)
    epochs.increment_by(epoch)
    if batch:
        epochs.increment_ready()
        epochs.increment_started()
        trainer.fit_loop.restarting = True


def end_epoch_now(trainer: Trainer) -> None:
    """Have the loop go on to `on_train_epoch_end`, without another batch."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def end_epochs_only_if(trainer: Trainer, has_ended: Callable[[], bool]) -> None:
    """Lightning would also call `on_train_epoch_end` for an epoch that is only interrupted."""
    loop, end = trainer.fit_loop, trainer.fit_loop.on_advance_end

    def on_advance_end() -> None:
        if has_ended():
            end()
        # Lightning does this only after a batch, and a resumed epoch may have none left.
        loop.epoch_loop.on_iteration_done()

    loop.on_advance_end = on_advance_end  # type: ignore[method-assign]


def validate_now(trainer: Trainer) -> None:
    """Run the validation loop from a hook. Lightning itself runs it only right after a batch."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def running_hook(module: LightningModule) -> str | None:
    """The name of the hook that Lightning is calling, which decides `log`'s defaults."""
    return module._current_fx_name


def average_of(callback: WeightAveraging) -> AveragedModel:
    """The model that the callback has built in its `setup`."""
    assert callback._average_model is not None
    return callback._average_model


def read_optimizers(configured: Any) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """The optimizers and schedulers in whatever `configure_optimizers` has returned."""
    optimizers, schedulers, monitor = _configure_optimizers(configured)
    return optimizers, _configure_schedulers_automatic_opt(schedulers, monitor)


def set_device(model: nn.Module, device: torch.device) -> None:
    """Set `self.device` in each LightningModule, without moving its weights."""
    for module in model.modules():
        if "_device" in vars(module) and not isinstance(module, Metric):
            vars(module)["_device"] = device


def batch_value(metric: Metric) -> Any:
    """What the metric's last call returned. Lightning logs that for a step."""
    return metric._forward_cache


def metric_state(metric: Metric) -> dict[str, Any]:
    """A copy of what the metric has accumulated on this rank."""
    return _copied({**metric.metric_state, "_update_count": metric.update_count}, metric.device)


def load_metric_state(metric: Metric, state: dict[str, Any]) -> None:
    for name, value in _copied(state, metric.device).items():
        setattr(metric, name, value)
    metric._computed = None


def _copied(state: dict[str, Any], device: torch.device) -> Any:
    return apply_to_collection(state, torch.Tensor, lambda x: x.detach().to(device, copy=True))
