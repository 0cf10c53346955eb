"""Every use of Lightning's private API. tests/test_lightning_internals.py fails when one moves."""

from lightning.fabric.utilities.distributed import _sync_ddp_if_available
from lightning.pytorch import Trainer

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


def set_logged_step(trainer: Trainer, step: int) -> None:
    """Lightning's own callbacks log at this count, which would start from 0 again on resume."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step
