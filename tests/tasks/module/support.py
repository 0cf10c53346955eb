"""A plain Lightning Trainer, fed a run's batches."""

import lightning
from torch.utils.data import DataLoader

from dragon_exp.data.build import build_dataset
from dragon_exp.models.build import build_model
from dragon_exp.runs.folder import RunFolder


class Recorder(lightning.pytorch.loggers.Logger):
    name = version = "recorder"

    def __init__(self):
        self.values = {}

    def log_metrics(self, metrics, step):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)

    def log_hyperparams(self, params):
        pass


def plain_fit(run, *callbacks):
    """The trained module, and each logged name's values."""
    config = RunFolder(run.path).config()
    dataset, rows = build_dataset(config, None), range(config.data.batch_size)
    model, datamodule = build_model(config.model, None, config.seed), dataset.datamodule
    length = dataset.training_rows // len(rows)

    def epoch():
        steps = range(trainer.current_epoch * length, (trainer.current_epoch + 1) * length)
        return DataLoader([dataset.batch(step, rows) for step in steps], batch_size=None)

    datamodule.train_dataloader, datamodule.setup = epoch, lambda stage: None
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=config.trainer.max_steps // length,
        reload_dataloaders_every_n_epochs=1,
        num_sanity_val_steps=-1,
        gradient_clip_val=config.optimizer.clip_norm,
        callbacks=list(callbacks),
        logger=Recorder(),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, datamodule)
    return model, trainer.logger.values
