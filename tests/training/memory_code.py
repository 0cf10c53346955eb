"""Users' models that are built on meta, or cannot be, and one that runs out of memory."""

import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from dragon_exp.models.gpt import GPT
from tests.own_code import Bigram


class Greedy(Bigram):
    """On one rank, a training pass over more than `rows` asks for more than any machine has."""

    def __init__(self, vocab_size, rows=99, rank=0):
        super().__init__(vocab_size)
        self.rows, self.rank = rows, rank

    def forward(self, tokens):
        rank = dist.get_rank() if dist.is_initialized() else 0
        if self.training and rank == self.rank and len(tokens) > self.rows:
            torch.empty(2**58, device=tokens.device)
        return super().forward(tokens)


class Seeded(nn.Module):
    """`style` says what else the constructor does."""

    def __init__(self, vocab_size, style="plain"):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.head.weight, self.style = self.embed.weight, style
        self.norm = nn.LayerNorm(8)
        self.gain = nn.Parameter(torch.ones(8, device="cpu"))
        self.register_buffer("shift", torch.ones(8, device=None if style == "buffer" else "cpu"))
        self.offset = torch.ones(()).item() if style == "reads" else 0.0

    def initial_value(self, name, generator):
        parameter = self.get_parameter(name)
        if name == "head.bias":
            return torch.tensor(0.25)
        if name.startswith("norm.") and self.style == "keeps":
            return parameter.clone()
        return torch.randn(parameter.shape, generator=generator)

    def forward(self, tokens):
        return self.head(self.gain * self.norm(self.embed(tokens) + self.shift)) + self.offset


class Watched(GPT):
    """Notes how many elements of parameters the rank has in memory, as each is asked for."""

    made = weakref.WeakSet()  # noqa: RUF012 (shared on purpose)

    def __init__(self, vocab_size, notes):
        super().__init__(vocab_size, n_layer=6, n_embd=32, n_head=2)
        self.mark_stock(Watched, dict(self.named_parameters()))  # so it is built as the GPT is
        self.notes = notes
        self.made.add(self)

    def initial_value(self, name, generator):
        parameters = (p for model in self.made for p in model.parameters() if not p.is_meta)
        parts = (getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)) for p in parameters)
        with Path(self.notes).open("a") as file:
            file.write(f"{sum(part.numel() for part in parts)}\n")
        return super().initial_value(name, generator)
