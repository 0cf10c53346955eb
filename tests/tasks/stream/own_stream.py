"""Stateful models as a user would write them."""

from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn

from dragon_exp.models.contracts import State


class Shifts(nn.Module):
    """Reads the last two windows' means. It starts from ones, and hands a part of its state on."""

    def __init__(self, vocab_size, grows=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.grows = grows

    def initial_state(self, rows):
        return State(tuple(self.head.weight.new_ones(rows, 1, 8) for _ in range(2)), 0)

    def advance(self, tokens, state):
        x, (last, older) = self.embed(tokens), state.layers
        logits = self.head(x + last + 2 * older + state.position / 100)
        new = x if self.grows else x.mean(1, keepdim=True)
        return logits, State((new, last), state.position + tokens.shape[1])


class FixedLength(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.places = nn.Embedding(vocab_size, vocab_size), nn.Embedding(16, 1)

    def forward(self, tokens):
        return self.embed(tokens) + self.places(torch.arange(tokens.shape[1]))


class Overflow(Callback):
    """Makes every fp16 step overflow at first."""

    def on_train_batch_start(self, trainer, module, *_):
        module.loss_scale.value = 2.0**16

    def on_train_batch_end(self, trainer, module, *_):
        module.log("own/scale", module.loss_scale.value)


class BlockSecondRank(Callback):
    """Puts a folder where rank 1 will write its state at step 2."""

    def on_train_batch_end(self, trainer, module, *_):
        if module.step == 2 and trainer.global_rank == 1:
            staged = Path(trainer.default_root_dir, "checkpoints", ".step-00000002")
            (staged / "carried-1.safetensors").mkdir(parents=True)
