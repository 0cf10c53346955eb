import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torchmetrics import MeanMetric

from dragon_exp.lightning_internals import (
    batch_value,
    load_metric_state,
    metric_state,
    resume_at,
    set_device,
)


def test_the_private_names_are_still_there():
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    assert callable(trainer._signal_connector.register_signal_handlers)
    assert trainer.fit_loop.epoch_loop._build_kwargs.__code__.co_varnames[1:3] == (
        "kwargs",
        "batch",
    )
    assert callable(trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor)
    assert trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed == 0
    assert trainer.fit_loop.epoch_loop._batches_that_stepped == 0
    assert callable(trainer.fit_loop.on_advance_end)
    assert callable(trainer.fit_loop.epoch_loop.val_loop.run)
    assert trainer.fit_loop.epoch_loop.batch_progress.is_last_batch is False
    assert LightningModule()._current_fx_name is None
    assert WeightAveraging()._average_model is None


def test_the_counters_can_be_set():
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(module := LightningModule())
    module.automatic_optimization = False
    resume_at(trainer, step=7, epoch=2, batch=1)
    loop = trainer.fit_loop
    assert (trainer.global_step, trainer.current_epoch) == (7, 2)
    assert (loop.total_batch_idx, loop.batch_idx) == (6, 0)
    loop.update_restart_stage()
    assert loop.restarted_mid_epoch


def test_a_modules_device_and_a_metrics_state_can_be_set():
    set_device(module := LightningModule(), torch.device("meta"))
    assert module.device.type == "meta"
    seen, other = MeanMetric(), MeanMetric()
    seen(3.0)
    seen(5.0)
    load_metric_state(other, metric_state(seen))
    assert (batch_value(seen), other.compute(), other.update_count) == (5, 4, 2)
