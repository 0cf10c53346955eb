"""LightningModules as users write them. None of them imports the package."""

import lightning
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset


class Blobs(lightning.LightningDataModule):
    """Three steps of 8 rows are an epoch. No number of ranks divides the 11 validation rows."""

    def setup(self, stage):
        x = torch.randn(35, 4, generator=torch.Generator().manual_seed(0))
        y = (x[:, 0] + x[:, 1] * x[:, 2] > 0).long()
        self.sets = TensorDataset(x[:24], y[:24]), TensorDataset(x[24:], y[24:])

    def train_dataloader(self):
        return DataLoader(self.sets[0], 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.sets[1], 8)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 3), batch[1]


class Steps:
    """Only what Lightning needs."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.body(x).tanh())

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Plain(Steps, lightning.LightningModule):
    pass


class OldName(Steps, pytorch_lightning.LightningModule):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 2 * self.training_step(batch))


class Busy(Plain):
    """It logs in every way, has hooks with state, and three schedulers."""

    def __init__(self, rate=0.3):
        super().__init__()
        self.save_hyperparameters()
        self.drop = nn.Dropout(0.5).eval()
        self.left_out = nn.Parameter(torch.ones(()))
        self.train_acc = torchmetrics.classification.BinaryAccuracy()
        self.scores = torchmetrics.MetricCollection(
            {"auc": torchmetrics.AUROC("binary")}, prefix="val_"
        )
        self.val_mean, self.worst = torchmetrics.MeanMetric(), torchmetrics.MaxMetric()
        self.epochs_seen, self.gain = 0, 1.0

    def setup(self, stage):
        self.rows = len(self.trainer.datamodule.sets[0])

    def training_step(self, batch, batch_idx):
        logits = self(self.drop(batch[0])) * self.left_out * self.gain
        loss = F.cross_entropy(logits, batch[1]) * (1 + self.epochs_seen / self.rows)
        self.train_acc(logits.argmax(1), batch[1])
        self.log("acc", self.train_acc, on_step=True, on_epoch=True)
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        self.log("positives", batch[1].sum().float(), reduce_fx="sum")
        self.log_dict({"index": float(batch_idx), "at": float(self.global_step)})
        self.log("rate", self.optimizers().param_groups[-1]["lr"])
        assert len(self.lr_schedulers()) == 3
        self.log("hidden", loss, logger=False)
        return {"loss": loss, "labels": batch[1]}

    def on_before_optimizer_step(self, optimizer):
        self.log("momentum", optimizer.param_groups[0]["momentum"])

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.scores.update(logits.softmax(1)[:, 1], batch[1])
        self.val_mean(F.cross_entropy(logits, batch[1]), len(logits))
        self.log_dict(self.scores)
        self.log("val/loss", self.val_mean)
        self.log("margin", logits[:, 0].mean())
        self.log("top", logits.max(), reduce_fx=torch.max)
        return logits

    def on_validation_epoch_end(self):
        self.worst(self.val_mean.compute())
        self.log("worst", self.worst.compute())
        self.log("sample", self(torch.ones(4, device=self.device))[0])

    def on_train_epoch_end(self):
        self.epochs_seen += 1
        self.log("epoch_number", float(self.current_epoch))

    def on_save_checkpoint(self, checkpoint):
        assert "head.weight" in checkpoint["state_dict"]
        checkpoint["epochs_seen"] = self.epochs_seen

    def on_load_checkpoint(self, checkpoint):
        self.epochs_seen = checkpoint["epochs_seen"]

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters(), "lr": 0.1}, {"params": self.head.parameters()}]
        optimizer = torch.optim.SGD(groups, self.hparams.rate, momentum=0.5, weight_decay=0.01)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        return [optimizer], [
            {
                "scheduler": lr_scheduler.StepLR(optimizer, 1, 0.9),
                "interval": "step",
                "frequency": 2,
            },
            lr_scheduler.MultiStepLR(optimizer, [2], 0.7),
            {"scheduler": plateau, "monitor": "val/loss"},
        ]


class Meddler(lightning.Callback):
    """It reads and sets the module's attributes, and reads what its steps return."""

    def on_train_batch_start(self, trainer, module, *_):
        module.gain = 1 + module.hparams.rate * trainer.global_step / module.rows

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert outputs["labels"].equal(batch[1])

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert outputs.shape == (len(batch[0]), 2)


class Assembled(lightning.LightningModule):
    """In the manner of lightning-hydra-template, the config builds its parts."""

    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore="net")
        self.net, self.val_loss = net, torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.val_loss(self.training_step(batch, batch_idx), len(batch[1]))
        self.log("val/loss", self.val_loss, on_step=False, on_epoch=True)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}
