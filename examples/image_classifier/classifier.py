"""An ordinary Lightning image classifier. `python classifier.py` trains it with a plain Trainer."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split
from torchmetrics.classification import MulticlassAccuracy

SHAPES = ("square", "disc", "diamond", "cross")
SIDE = 16


class Shapes(Dataset):
    """Noisy images of one shape each. They are drawn here, so there is nothing to download."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        generator, label = torch.Generator().manual_seed(index), index % len(SHAPES)
        row, column, radius = torch.rand(3, generator=generator)
        y = (torch.arange(SIDE)[:, None] - 6 - 3 * row).abs()
        x = (torch.arange(SIDE) - 6 - 3 * column).abs()
        distances = (x.maximum(y), x.hypot(y), x + y, x.maximum(y) + 9 * (x.minimum(y) > 1))
        image = distances[label] < 4 + 2 * radius
        return image + 0.2 * torch.randn(1, SIDE, SIDE, generator=generator), label


class ShapesDataModule(L.LightningDataModule):
    def __init__(self, size=2560, batch_size=32, num_workers=0):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.train_set, self.val_set = random_split(Shapes(self.hparams.size), [0.8, 0.2])

    def train_dataloader(self):
        return self.loader(self.train_set, shuffle=True)

    def val_dataloader(self):
        return self.loader(self.val_set, shuffle=False)

    def loader(self, items, shuffle):
        sizes = self.hparams
        return DataLoader(items, sizes.batch_size, shuffle, num_workers=sizes.num_workers)


class Classifier(L.LightningModule):
    def __init__(self, width=16, lr=1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.GELU(),
            nn.AvgPool2d(2),
            nn.Flatten(),
        )
        self.head = nn.Linear(2 * width * (SIDE // 4) ** 2, len(SHAPES))
        self.train_accuracy = MulticlassAccuracy(len(SHAPES), average="micro")
        self.val_accuracy = MulticlassAccuracy(len(SHAPES), average="micro")

    def forward(self, images):
        return self.head(self.backbone(images))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        self.train_accuracy(logits, labels)
        self.log("train/accuracy", self.train_accuracy, on_step=True, on_epoch=True)
        return F.cross_entropy(logits, labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        self.val_accuracy(logits, labels)
        self.log("val/loss", F.cross_entropy(logits, labels), prog_bar=True)
        self.log("val/accuracy", self.val_accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.01)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


if __name__ == "__main__":
    L.Trainer(max_epochs=4).fit(Classifier(), ShapesDataModule())
