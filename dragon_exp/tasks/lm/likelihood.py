"""The log-probability that a language model gives to continuations of contexts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dragon_exp.data.contracts import IGNORE
from dragon_exp.hardware.devices import autocast, varying_lengths
from dragon_exp.models.contracts import Stateful, offers
from dragon_exp.runs.console import log
from dragon_exp.tasks.lm.contexts import PREFILL

BATCH_SIZE = 16
MOST_LOGITS = 2**27  # in one pass, unless one row alone has more
Pair = tuple[list[int], list[int]]  # a context of at least one token, and its continuation


class Score(NamedTuple):
    log_probability: float  # in nats, summed over the continuation
    is_greedy: bool  # each of its tokens was the likeliest


class _Row(NamedTuple):
    pair: int
    tokens: list[int]
    scored: int  # how many of the last tokens


@dataclass
class Scorer:
    """A token sees at most `window` tokens before it. The model must be in eval mode."""

    model: nn.Module
    vocab_size: int
    window: int | None
    precision: str = "fp32"
    batch_size: int = BATCH_SIZE
    trained_on: int | None = None  # without a window, warn once of a row longer than this

    @torch.no_grad()
    def score(self, pairs: Sequence[Pair]) -> list[Score]:
        rows = [row for index, pair in enumerate(pairs) for row in self._rows(index, *pair)]
        rows.sort(key=lambda row: -len(row.tokens))  # so that a lack of memory shows at once
        self._warn_of_length(len(rows[0].tokens) - 1 if rows else 0)
        sums, greedy, start = [0.0] * len(pairs), [True] * len(pairs), 0
        while start < len(rows):
            room = MOST_LOGITS // (self.vocab_size * len(rows[start].tokens))
            batch = rows[start : start + max(1, min(self.batch_size, room))]
            for row, total, misses in zip(batch, *self._read(batch), strict=True):
                sums[row.pair] += total
                greedy[row.pair] &= not misses
            start += len(batch)
        return [Score(*each) for each in zip(sums, greedy, strict=True)]

    def _rows(self, index: int, context: list[int], continuation: list[int]) -> Iterator[_Row]:
        """A long continuation is cut into windows, and each is filled up with what precedes it."""
        tokens = context + continuation
        window = self.window or len(tokens)
        for start in range(len(context), len(tokens), window):
            stop = min(start + window, len(tokens))
            yield _Row(index, tokens[max(0, stop - window - 1) : stop], stop - start)

    def _read(self, rows: Sequence[_Row]) -> tuple[list[float], list[int]]:
        """Each row's log-probability, and how many of its tokens were not the likeliest."""
        device, width = next(self.model.parameters()).device, len(rows[0].tokens) - 1
        inputs = torch.zeros(len(rows), width, dtype=torch.long)  # no token sees the padding
        targets = torch.full_like(inputs, IGNORE)
        for index, (_, tokens, scored) in enumerate(rows):
            end = len(tokens) - 1
            inputs[index, :end] = torch.tensor(tokens[:-1])
            targets[index, end - scored : end] = torch.tensor(tokens[-scored:])
        sums = torch.zeros(len(rows), dtype=torch.float64)
        misses, start = torch.zeros(len(rows), dtype=torch.long), 0
        with autocast(device, self.precision), varying_lengths():
            for logits in self._logits(inputs.to(device)):
                piece = targets[:, start : start + logits.shape[1]]
                places, start = (piece != IGNORE).nonzero(as_tuple=True), start + logits.shape[1]
                chosen, wanted = logits[places].float().log_softmax(-1), piece[places].to(device)
                scores = chosen.gather(1, wanted[:, None])[:, 0]
                sums.index_add_(0, places[0], scores.cpu().double())
                misses.index_add_(0, places[0], (chosen.argmax(-1) != wanted).cpu().long())
        return sums.tolist(), misses.tolist()

    def _logits(self, inputs: Tensor) -> Iterator[Tensor]:
        """In pieces along the tokens, for a model with a state, so that any length fits."""
        if inputs.shape[1] <= PREFILL or not offers(self.model, Stateful):
            yield self.model(inputs)
            return
        state = self.model.initial_state(len(inputs))
        for piece in inputs.split(PREFILL, dim=1):
            logits, state = self.model.advance(piece, state)
            yield logits

    def _warn_of_length(self, longest: int) -> None:
        if self.window is None and self.trained_on and longest > self.trained_on:
            log.warning(
                f"Reading up to {longest:,} tokens at once, and the model was trained on rows of "
                f"{self.trained_on:,}. It may score better with --window {self.trained_on}."
            )
            self.trained_on = None
