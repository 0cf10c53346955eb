"""Every use of Lightning's private API. tests/test_lightning_internals.py fails when one moves."""

from lightning.fabric.utilities.distributed import _sync_ddp_if_available as sync_tensor
from lightning.pytorch import Trainer

__all__ = [
    "leave_signals_alone",
    "pass_only_the_batch",
    "set_global_step",
    "set_logged_step",
    "sync_tensor",
]


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning would answer SIGTERM by raising, and reads a flag from the GPU each step for it."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def pass_only_the_batch(trainer: Trainer) -> None:
    """Lightning would inspect `training_step`'s signature at each step anew."""
    trainer.fit_loop.epoch_loop._build_kwargs = lambda kwargs, batch, _: kwargs | {"batch": batch}  # type: ignore[method-assign, assignment]


def set_global_step(trainer: Trainer, step: int) -> None:
    """Keep `trainer.global_step` true for users' callbacks: Lightning never sees an update."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step


def set_logged_step(trainer: Trainer, step: int) -> None:
    """Lightning's own callbacks log at this count, which would start from 0 again on resume."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step
