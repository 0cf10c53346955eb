from lightning.pytorch import Trainer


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
