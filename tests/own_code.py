"""Classes as a user would write them, and callbacks that make things go wrong."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.checkpoint import checkpoint

from dragon_exp.tasks.lm.task import LanguageModeling


class Bigram(nn.Module):
    """Tokens in, logits out, and nothing more: tied weights, a scalar, torch's own dropout."""

    def __init__(self, vocab_size, width=8, dropout=0.0):
        super().__init__()
        self.embed, self.drop = nn.Embedding(vocab_size, width), nn.Dropout(dropout)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, vocab_size)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.randn(width))

    def forward(self, tokens):
        return self.gain * self.head(self.drop(self.mix(self.embed(tokens) + self.shift)))


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        x = torch.tensor([index / 50, 1.0]) + 0.01 * torch.randn(2)
        return x, 3 * x[:1]


class Regression:
    def __init__(self):
        self.passes = 0

    def loss(self, model, batch):
        self.passes += model.training
        errors = model(batch[0]) - batch[1]
        return errors.square().sum(), len(errors), {"error": errors.abs().sum()}

    def state_dict(self):
        return {"passes": torch.tensor(self.passes), 1: (2.0, None)}

    def load_state_dict(self, state):
        assert state[1] == (2.0, None)
        self.passes = int(state["passes"])


class Amplified(LanguageModeling):
    def score(self, outputs, batch):
        total, count = super().score(outputs, batch)
        return total * 1e6, count


class Unrepeatable(Bigram):
    """It calls an operator that has no deterministic kernel, even on a CPU."""

    def forward(self, tokens):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return super().forward(tokens)


class Counter(Callback):
    def __init__(self, stop_at=None):
        self.updates, self.stop_at = 0, stop_at

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.updates += 1

    def on_train_batch_end(self, trainer, module, *_):
        module.log_dict({"own/updates": self.updates, "own/global_step": trainer.global_step})
        trainer.should_stop |= trainer.global_step == self.stop_at

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


class Fault(Callback):
    """Does `what` on one rank, in the update that makes `step` or in that step's validation."""

    def __init__(self, what, step, rank=0, validating=False):
        self.what, self.step, self.rank, self.validating = what, step, rank, validating

    def on_train_batch_start(self, trainer, *_):
        if not self.validating:
            self.strike(trainer, trainer.global_step + 1)

    def on_validation_batch_start(self, trainer, *_):
        if self.validating:
            self.strike(trainer, trainer.global_step)

    def strike(self, trainer, step):
        if (step, trainer.global_rank) != (self.step, self.rank):
            return
        if self.what == "raise":
            raise ZeroDivisionError("planted")
        if self.what == "fill_disk":
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, 15_000))
        elif self.what == "mark":
            Path(trainer.default_root_dir, "marked").touch()
        else:
            os.kill(os.getpid(), signal.Signals[self.what])


def fault(what, step, **more):
    keys = {"_target_": "tests.own_code.Fault", "what": what, "step": step, **more}
    return [f"callbacks.fault.{key}={value}" for key, value in keys.items()]


class ForbidWaiting(Callback):
    """Makes torch raise if the host waits for the GPU, from step 4 to step 10."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 4 <= trainer.global_step < 10 else "default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


class Normalized(Bigram):
    """It keeps running statistics, and `late` has no part in a step's second pass."""

    def __init__(self, vocab_size, reentrant=False):
        super().__init__(vocab_size)
        self.norm, self.late = nn.BatchNorm1d(8), nn.Parameter(torch.ones(8))
        self.reentrant, self.passes = reentrant, 0

    def forward(self, tokens):
        self.passes += self.training
        x = self.norm(self.embed(tokens).mT).mT
        for _ in range(2):
            x = checkpoint(self.mix, x, use_reentrant=self.reentrant)
        return self.head(x * self.late if self.training and self.passes % 2 else x)
