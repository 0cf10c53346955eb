"""The baseline: a pre-norm transformer with rotary positions.

Like Dragon it has no biases or norm gains and an untied head, so that the two differ in their
layers alone.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.kernels.dropout import drop
from dragon_exp.kernels.layer import norm, rope, rotation_table
from dragon_exp.models.base import StagedModel, compiled, is_worth_compiling
from dragon_exp.models.contracts import Head, Stage
from dragon_exp.models.head import LinearHead

ROTARY_BASE = 10000.0


@cache
def _turns(length: int, width: int, device: torch.device) -> Tensor:
    """The factors of a pair and of its swapped self in the rotation, [2, T, 1, 2, width / 2]."""
    like = torch.empty(0, dtype=torch.float32, device=device)
    cos, sin = rotation_table(0, length, range(width), width, ROTARY_BASE, like).unbind(-1)
    return torch.stack([torch.stack(pair, 1) for pair in ((cos, cos), (-sin, sin))])[:, :, None]


def _is_plain(module: nn.Module) -> bool:
    """Whether its weight can stand for it."""
    is_hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) is nn.Linear and module.bias is None and not is_hooked


class Block(nn.Module):
    def __init__(
        self, index: int, n_embd: int, n_head: int, n_neurons: int, p: float, shifted_heads: int = 0
    ) -> None:
        super().__init__()
        self.index, self.n_head, self.p, self.shifted_heads = index, n_head, p, shifted_heads
        self.compiles = False
        self.query = nn.Linear(n_embd, n_embd, bias=False)
        self.key = nn.Linear(n_embd, n_embd, bias=False)
        self.value = nn.Linear(n_embd, n_embd, bias=False)
        self.attention_out = nn.Linear(n_embd, n_embd, bias=False)
        self.mlp_in = nn.Linear(n_embd, n_neurons, bias=False)
        self.mlp_out = nn.Linear(n_neurons, n_embd, bias=False)

    def forward(self, x: Tensor, keys: Tensor | None, starts: Tensor | None = None) -> Tensor:
        """x is [B, T, D]. Bool `starts` [B, T] marks the first token of each document."""
        # As a tensor, the dropout's site lets all blocks share one compiled graph.
        site = 0 if keys is None else keys.new_full((), 2 * self.index)
        if self.compiles and is_worth_compiling(x):
            turns = _turns(x.shape[1], x.shape[2] // self.n_head, x.device)
            return compiled(type(self)._compute)(self, x, keys, site, starts, turns)
        return self._compute(x, keys, site, starts)

    def _compute(
        self,
        x: Tensor,
        keys: Tensor | None,
        site: Any,
        starts: Tensor | None,
        turns: Tensor | None = None,
    ) -> Tensor:
        u, in_halves = norm(x), turns is not None and _is_plain(self.query) and _is_plain(self.key)
        q, k, v = self._project_in_halves(u, turns) if in_halves else self._project(u)
        x = x + drop(self._attend(q, k, v, starts), self.p, keys, site)
        mlp = self.mlp_out(F.gelu(self.mlp_in(norm(x))))
        return x + drop(mlp, self.p, keys, site + 1)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q and k, rotated, and v: each [B, H, T, width]."""
        q, k, v = (
            project(x).unflatten(-1, (self.n_head, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        length, width = q.shape[-2:]
        rotation = rotation_table(0, length, range(width), width, ROTARY_BASE, x)
        return rope(q, rotation), rope(k, rotation), v

    def _project_in_halves(self, x: Tensor, turns: Any) -> tuple[Tensor, Tensor, Tensor]:
        """`_project` in a form that compiles to faster code.

        In q and k, each head has the first of every pair, and then the second of every pair. That
        order does not change q · k.
        """

        def turned(linear: nn.Linear) -> Tensor:
            weight = linear.weight.unflatten(0, (self.n_head, -1, 2)).transpose(1, 2).flatten(0, 2)
            halves = F.linear(x, weight).unflatten(-1, (self.n_head, 2, -1))
            return (halves * turns[0] + halves.flip(-2) * turns[1]).flatten(-2).to(halves.dtype)

        q, k, v = (
            turned(self.query),
            turned(self.key),
            self.value(x).unflatten(-1, (self.n_head, -1)),
        )
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def _shifted(self, k: Tensor, starts: Tensor | None) -> Tensor:
        """On the last heads, a token takes the key of the one before it, or zero if it is first."""
        k = k.transpose(1, 2)
        before = F.pad(k[:, :-1], (0, 0, 0, 0, 1, 0))
        if starts is not None:
            before = before.masked_fill(starts[:, :, None, None], 0)
        is_plain = torch.arange(self.n_head, device=k.device) < self.n_head - self.shifted_heads
        return torch.where(is_plain[:, None], k, before).transpose(1, 2)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None) -> Tensor:
        if self.shifted_heads:
            k = self._shifted(k, starts)
        mask = None
        if starts is not None:
            document = starts.cumsum(1)[:, None, :, None]
            mask = (document == document.mT).tril()
        a = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.attention_out(a.transpose(1, 2).flatten(2))


class GPT(StagedModel):
    """The arguments are the keys under `model`. A block is called as `block(x, row_keys)`."""

    def __init__(
        self,
        vocab_size: int,
        n_layer: int,
        n_embd: int,
        n_head: int,
        n_neurons: int | None = None,
        dropout: float = 0.0,
        shifted_heads: int = 0,
    ) -> None:
        super().__init__(dropout)
        self.embed = nn.Embedding(vocab_size, n_embd)
        self.blocks = nn.ModuleList(
            Block(index, n_embd, n_head, n_neurons or 4 * n_embd, dropout, shifted_heads)
            for index in range(n_layer)
        )
        self.lm_head = LinearHead(n_embd, vocab_size, bias=False)
        self.mark_stock(GPT, [name for name, _ in self.named_parameters()])

    def read(self, tokens: Tensor) -> Tensor:
        """The stream [B, T, D] that the first block reads."""
        return self.embed(tokens)

    def write(self, x: Tensor) -> Tensor:
        """Logits [B, T, vocab] from the last block's stream."""
        return self.lm_head(norm(x))

    def compile_layers(self) -> None:
        for block in self.blocks:
            cast(Block, block).compiles = True

    def head_modules(self) -> Sequence[nn.Module]:
        return [self, self.lm_head]

    def write_with(self, head: Head, stream: Tensor) -> object:
        with self.lm_head.computed_by(head):
            return self.write(stream)

    def stages(self, starts: Tensor | None = None, head: Head | None = None) -> Sequence[Stage]:
        # A subclass may use a parameter of its own at either end, or tie the two.
        ends = [name for name, _ in self.named_parameters() if not name.startswith("blocks.")]
        first, last = (["embed.weight"], ["lm_head.weight"]) if self.is_stock else (ends, ends)
        runs = [x if starts is None else partial(x, starts=starts) for x in self.blocks]
        return [
            Stage(lambda tokens, _: self.read(tokens), first),
            *(
                Stage(
                    runs[index], [f"blocks.{index}.{name}" for name, _ in block.named_parameters()]
                )
                for index, block in enumerate(self.blocks)
            ),
            Stage(lambda x, _: self.logits_or_loss(x, head), last),
        ]

    def initial_value(self, name: str, generator: torch.Generator) -> Tensor:
        value = super().initial_value(name, generator)
        # As in GPT-2, so that the stream's variance does not grow with depth.
        is_scaled = name.endswith("_out.weight") and self.is_drawn(name)
        return value / (2 * len(self.blocks)) ** 0.5 if is_scaled else value

    def hidden_matrices(self) -> Sequence[str]:
        return [name for stage in self.stages()[1:-1] for name in stage.parameters]
