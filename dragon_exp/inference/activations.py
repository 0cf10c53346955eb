"""A Dragon's neurons on a text, read in pieces that fit in memory.

L is layers, T tokens and N neurons. Neuron i is number i mod n of head i div n.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError, require_unicode
from dragon_exp.models.contracts import Watched, require_intact
from dragon_exp.models.dragon.model import Dragon

_PIECE_VALUES = 2**23  # in one layer's x, or in the logits, of a piece
_STATE_VALUES = 2**25  # in the state of the rows that are read together

Observer = Callable[[int, Tensor, Tensor, Tensor], None]  # layer, places [P], x and g [P, N]
Advance = Callable[[int], None]  # is told how much more of the work is done


class Activations(NamedTuple):
    """`tokens` has each token's text. x and g are [L, T, N], on the CPU."""

    tokens: list[str]
    x: Tensor
    g: Tensor


@dataclass
class Text:
    """Tokens [T] in rows of `row` tokens. The model starts each row with an empty state."""

    tokens: Tensor
    row: int
    tokenizer: Tokenizer
    starts: Tensor | None = None  # bool [T], if documents are isolated

    @cached_property
    def pieces(self) -> list[str]:
        """Each token's text. A character that takes several tokens belongs to the last of them."""
        decode = self.tokenizer.decoder()
        return [decode([token]) for token in self.tokens.tolist()]

    @cached_property
    def is_first(self) -> Tensor:
        """Bool [T]: the tokens at which the model remembers nothing."""
        first = torch.arange(len(self.tokens)) % self.row == 0
        return first if self.starts is None else first | self.starts


def require_dragon(model: nn.Module, feature: str) -> Dragon:
    if not isinstance(model, Dragon):
        name = type(model).__name__
        raise UsageError(f"{feature} shows a Dragon's neurons, and this model is a {name}.")
    require_intact(model, Watched, feature)
    return model


def activations(module: nn.Module, tokenizer: Tokenizer | None, prompt: str) -> Activations:
    model = require_dragon(module, "Trained.activations")
    require_unicode(prompt, "The text")
    if tokenizer is None:
        raise UsageError("This model was not trained on text. Call its watch with your tokens.")
    if not (tokens := tokenizer.encode(prompt)):
        raise UsageError("The text has no tokens. Give a longer one.")
    shape = (2, model.n_layer, len(tokens), model.options.n_neurons)
    if (size := 4 * torch.Size(shape).numel()) > psutil.virtual_memory().available:
        raise UsageError(
            f"The activations of {len(tokens):,} tokens take {size / 1e9:,.1f} GB, which is more "
            "than the free memory. Give a shorter text."
        )
    text, found = Text(torch.tensor(tokens), len(tokens), tokenizer), torch.zeros(shape)

    def keep(layer: int, places: Tensor, x: Tensor, g: Tensor) -> None:
        found[0, layer, places], found[1, layer, places] = x.cpu(), g.cpu()

    watch(model, text, keep, lambda _: None)
    return Activations(text.pieces, *found)


@torch.no_grad()
def watch(model: Dragon, text: Text, observe: Observer, advance: Advance) -> None:
    """Show `observe` every token's neurons once for each layer."""
    for rows in _rows(model, text):
        state = model.initial_state(len(rows[0]))
        for places in rows:
            tokens, starts = _inputs(model, text, places)
            is_real, seen = places < len(text.tokens), set[int]()

            def see(layer: int, *neurons: Tensor) -> None:
                x, g = (each.transpose(1, 2)[is_real].flatten(1).float() for each in neurons)  # noqa: B023
                observe(layer, places[is_real], x, g)  # noqa: B023
                seen.add(layer)  # noqa: B023

            state = model.watch(tokens, state, see, **starts)
            if len(seen) < model.n_layer:
                raise UsageError(
                    f"{type(model).__name__}.layer does not show its neurons. It must pass x to "
                    "layer.mix, and g to layer.decode."
                )
            advance(int(is_real.sum()))


@torch.no_grad()
def probabilities(model: Dragon, text: Text, advance: Advance) -> Tensor:
    """[T]: the probability that the model gave each token before reading it, or NaN if none."""
    count = len(text.tokens)
    found = torch.full((count,), torch.nan)
    for rows in _rows(model, text):
        state = model.initial_state(len(rows[0]))
        for places in rows:
            tokens, starts = _inputs(model, text, places)
            logits, state = model.advance(tokens, state, **starts)
            has_next = places + 1 < count
            following = places[has_next] + 1
            targets = text.tokens[following].to(logits.device)
            losses = F.cross_entropy(logits[has_next].float(), targets, reduction="none")
            found[following] = (-losses).exp().cpu()
            advance(int((places < count).sum()))
    return found.masked_fill(text.is_first, torch.nan)


def _rows(model: Dragon, text: Text) -> Iterator[tuple[Tensor, ...]]:
    """For each group of rows, its pieces in order. A piece has the tokens' places, [B, T]."""
    count, row = len(text.tokens), min(text.row, len(text.tokens))
    at_once = max(1, _PIECE_VALUES // max(model.options.n_neurons, text.tokenizer.vocab_size))
    piece = min(row, at_once, 512)
    state = sum(each.numel() for each in model.initial_state(1).layers)
    together = max(1, min(at_once // piece, _STATE_VALUES // max(1, state)))
    for firsts in torch.arange(0, count, row).split(together):
        yield (firsts[:, None] + torch.arange(min(row, count - int(firsts[0])))).split(piece, 1)


def _inputs(model: Dragon, text: Text, places: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The last token repeats to fill the last row."""
    device, places = next(model.parameters()).device, places.clamp(max=len(text.tokens) - 1)
    starts = {} if text.starts is None else {"starts": text.starts[places].to(device)}
    return text.tokens[places].to(device), starts
