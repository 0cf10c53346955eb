"""A small regression, trained by a run and by a plain Trainer, and users' callbacks."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, WeightAveraging
from torch import nn
from torchmetrics import MeanMetric

import dragon_exp
from dragon_exp.data.build import build_dataset
from dragon_exp.launch.check_config import check_config
from dragon_exp.models.build import build_model
from dragon_exp.training.callbacks.custom import HOOKS

HERE = "tests.training.callbacks.support"
# 24 rows to train on, so 12 steps are 4 epochs. The 12 rows of validation are batches of 8 and 4.
REGRESSION = [
    *("model=custom", f"model._target_={HERE}.Net"),
    *("data=custom", f"data._target_={HERE}.Points", "data.val_fraction=0.33"),
    *("task=custom", f"task._target_={HERE}.Squares"),
    *("optimizer=sgd", "optimizer.momentum=0", "optimizer.weight_decay=0", "optimizer.lr=0.05"),
    *("optimizer.clip_norm=null", "schedule=constant", "schedule.warmup_steps=0"),
]


def callback(name, **keys):
    """The overrides for one of the classes below, or else one of Lightning's."""
    target = f"{HERE if name in globals() else 'lightning.pytorch.callbacks'}.{name}"
    return [f"callbacks.{name.lower()}.{k}={v}" for k, v in {"_target_": target, **keys}.items()]


class Net(nn.Module):
    """Its sizes do not divide between two ranks. It has a scalar, a tie and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.again = nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.again.weight = self.middle.weight
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.linspace(-1, 1, 5))

    def forward(self, x):
        hidden = self.middle(torch.tanh(self.first(x) + self.shift))
        return self.gain * self.again(torch.tanh(hidden)).sum(1)


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 36

    def __getitem__(self, index):
        x = torch.randn(3, generator=torch.Generator().manual_seed(index))
        return x, x[0] - x[1] * x[2]


class Squares:
    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().sum(), len(batch[1])


class Plain(LightningModule):
    """The same model and batches, with nothing of ours in the loop."""

    def __init__(self, config):
        super().__init__()
        self.model, self.data = build_model(config.model, None, 0), build_dataset(config, None)

    first = property(lambda self: self.model.first)

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch):
        loss = (self.model(batch[0]) - batch[1]).square().mean()
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        loss = (self.model(batch[0]) - batch[1]).square().mean()
        self.log("val/loss", loss, batch_size=len(batch[1]))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

    def train_dataloader(self):
        steps = range(3 * self.current_epoch, 3 * self.current_epoch + 3)
        return Listed([self.data.batch(step, range(8)) for step in steps])

    def val_dataloader(self):
        return Listed([self.data.validation_batch(rows) for rows in (range(8), range(8, 12))])


class Listed:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def train_plainly(lab, *callbacks, logger=False):
    module = Plain(check_config(dragon_exp.compose(lab.overrides(*REGRESSION))))
    trainer = Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=logger,
        default_root_dir=lab.folder,
        max_epochs=4,
        max_steps=12,
        val_check_interval=4,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=-1,
        log_every_n_steps=1,
        reload_dataloaders_every_n_epochs=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module)
    return module


def assert_same_weights(run, module):
    torch.testing.assert_close(run.tensors(), dict(module.model.state_dict()), rtol=1e-4, atol=1e-6)


class Recorder(LambdaCallback):
    """Appends each call of each hook to hooks-RANK.jsonl, with what a hook can see then."""

    def __init__(self):
        super().__init__()
        for name in HOOKS:
            setattr(self, name, lambda *args, name=name, **_: self.note(name, *args))

    def note(self, hook, trainer, module, *args):
        seen = {"hook": hook, "step": trainer.global_step, "epoch": trainer.current_epoch}
        seen |= {"sanity": trainer.sanity_checking, "max_steps": trainer.max_steps}
        if "_batch_" in hook:
            *outputs, (_, targets), seen["index"] = args
            seen["targets"] = targets.sum().item()
            for output in outputs:
                seen["loss"] = (output["loss"] if "train" in hook else output).item()
        if hook.startswith("on_train_batch"):
            seen |= {"of": trainer.num_training_batches, "is_last": trainer.is_last_batch}
            seen["total"] = trainer.estimated_stepping_batches
        if hook == "on_before_backward":
            seen["loss"] = args[0].item()
        if hook in ("on_train_batch_end", "on_train_epoch_end"):
            seen["train/loss"] = trainer.callback_metrics["train/loss"].item()
        if hook in ("on_validation_epoch_end", "on_validation_end") and not seen["sanity"]:
            seen["val/loss"] = trainer.callback_metrics["val/loss"].item()
        file = Path(trainer.default_root_dir, f"hooks-{trainer.global_rank}.jsonl")
        with file.open("a") as lines:
            lines.write(json.dumps(seen) + "\n")


def recorded(folder, rank=0):
    return [json.loads(line) for line in (folder / f"hooks-{rank}.jsonl").read_text().splitlines()]


class Tuner(Callback):
    """Changes the run through many hooks, and keeps its state in each way that Lightning offers."""

    def setup(self, trainer, module, stage):
        self.validations = self.epochs = 0

    def scale(self, trainer, factor):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] *= factor

    def on_train_epoch_start(self, trainer, module):
        self.scale(trainer, 0.9)

    def on_train_batch_start(self, trainer, module, batch, index):
        batch[0].mul_(1 + 0.1 * index)
        batch[1] = batch[1] + 0.01 * (self.validations + self.epochs)

    def on_before_backward(self, trainer, module, loss):
        loss *= 1.5

    def on_validation_end(self, trainer, module):
        self.validations += 1
        self.scale(trainer, 0.8)

    def on_train_epoch_end(self, trainer, module):
        self.epochs += 1
        trainer.optimizers[0].param_groups[0]["weight_decay"] += 0.01

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.epochs = checkpoint["epochs"]


class Noise(Callback):
    """Draws random numbers, reads an old metric, and changes a setting that has no schedule."""

    def on_train_epoch_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["momentum"] += 0.1 * torch.rand(()).item()

    def on_train_batch_start(self, trainer, module, batch, index):
        batch[1] += 0.1 * torch.randn(()) * float(trainer.callback_metrics.get("val/loss", 1))


class Statistics(Callback):
    def __init__(self, sync=False):
        self.sync = sync

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        keys = {"sync_dist": self.sync, "batch_size": len(batch[1])}
        self.log("own/mean", batch[1].mean(), on_step=True, on_epoch=True, **keys)
        self.log("own/most", batch[1].max(), on_step=False, on_epoch=True, reduce_fx="max", **keys)
        self.log("own/hidden", 1.0, logger=False)

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        self.log("own/val", batch[1].mean(), batch_size=len(batch[1]), sync_dist=self.sync)
        self.log("own/rows", float(len(batch[1])), reduce_fx=torch.sum, sync_dist=self.sync)

    def on_train_epoch_end(self, trainer, module):
        self.log("own/epoch", float(trainer.current_epoch))


class SetRate(Callback):
    """Sets every group's rate once, in `hook`."""

    def __init__(self, hook, step, lr):
        def set_rate(trainer, *_):
            for group in trainer.optimizers[0].param_groups if trainer.global_step == step else []:
                group["lr"] = lr

        setattr(self, hook, set_rate)


class StopIn(Callback):
    def __init__(self, hook, step):
        def stop(trainer, *_):
            trainer.should_stop |= trainer.global_step == step

        setattr(self, hook, stop)


class EachEpochWeightAveraging(WeightAveraging):
    """A subclass as Lightning's manual suggests, with a hook of its own."""

    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None and epoch_idx >= 1

    def on_train_batch_end(self, trainer, module, *args):
        super().on_train_batch_end(trainer, module, *args)
        module.log("own/step", float(trainer.global_step))


class Mean(WeightAveraging):
    """Its name does not show that it changes the result."""


class HandwrittenAverage(Callback):
    """Keeps tensors like the parameters, and saves them in place of the weights."""

    def on_train_start(self, trainer, module):
        if not hasattr(self, "average"):
            self.average = {k: x.clone() for k, x in module.state_dict().items()}

    def on_train_batch_end(self, trainer, module, *_):
        for key, weight in module.state_dict().items():
            self.average[key].lerp_(weight, 0.25)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"] = self.average

    def state_dict(self):
        return {"average": getattr(self, "average", None)}

    def load_state_dict(self, state):
        self.average = state["average"]


class OnlyTests(Callback):
    def on_test_end(self, trainer, module):
        print("tested")


def rows_of(batch):
    return len(batch["targets"])


class Inspector(Callback):
    """Calls the module, reads the model's attributes from it, and keeps NumPy's numbers."""

    def __init__(self):
        self.outputs, self.total = np.zeros(0), np.float32(0)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log("own/norm", module.first.weight.grad.norm())

    def on_train_epoch_end(self, trainer, module):
        self.outputs = np.append(self.outputs, module(torch.ones(1, 3)).item())
        self.total += np.float32(trainer.logged_metrics["own/norm"])
        assert isinstance(self.total, np.float32)
        module.log_dict({"own/output": self.outputs.mean(), "own/total": float(self.total)})

    def state_dict(self):
        return {"outputs": self.outputs, "total": self.total}

    def load_state_dict(self, state):
        self.outputs, self.total = state["outputs"], state["total"]


class Calls(Callback):
    """Does one thing that a run may be unable to do."""

    def __init__(self, what):
        self.what = what

    def on_train_start(self, trainer, module):
        match self.what:
            case "save":
                trainer.save_checkpoint(Path(trainer.default_root_dir, "own.ckpt"))
            case "forward":
                module(torch.zeros(1, 4, dtype=torch.long))
            case "metric":
                module.log("own/metric", MeanMetric())
            case "attribute":
                print(module.missing)
