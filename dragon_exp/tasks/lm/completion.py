"""Turn sampled tokens into text, which ends where a stop begins."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import nn

from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.tasks.lm.contexts import Context
from dragon_exp.tasks.lm.generation import NONE, Sampling, generate

Ending = Literal["length", "stop", "eos"]


class Stop(NamedTuple):
    text: str
    ending: Ending = "stop"
    is_written: bool = False  # the completion includes it


class Prompt(NamedTuple):
    tokens: list[int]
    stops: Sequence[Stop] = ()
    is_continued: bool = True  # or the completion is the start of a text


class Completion:
    """One sample. `ending` is None until it is whole, and `tokens` leaves out those of a stop."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, limit: int) -> None:
        self.tokens, self._limit, self._stops = 0, limit, prompt.stops
        self.ending: Ending | None = None if limit else "length"
        self._decode = tokenizer.decoder()
        if prompt.is_continued:
            self._decode(prompt.tokens)  # a token's text may depend on those before it
        self._parts: list[str] = []
        self._taken = 0
        self._held = ""  # text that may be the start of a stop
        self._starts: list[int] = []  # where in `_held` each of the last tokens starts

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def take(self) -> str:
        """The text that is new since the last call."""
        new, self._taken = self._parts[self._taken :], len(self._parts)
        return "".join(new)

    def add(self, token: int) -> None:
        if self.ending or token == NONE:
            return
        self.tokens += 1
        self._starts.append(len(self._held))
        held = self._held = self._held + self._decode([token])
        if found := [(held.index(stop.text), stop) for stop in self._stops if stop.text in held]:
            start, stop = min(found)
            end, self.ending = start + len(stop.text) * stop.is_written, stop.ending
            self.tokens -= len(self._starts) - bisect_left(self._starts, end)
        elif self.tokens == self._limit:
            end, self.ending = len(held), "length"
        else:
            open_ends = (i for i in range(len(held)) if self._may_start_stop(held[i:]))
            end = next(open_ends, len(held))
        self._parts.append(held[:end])
        self._held, self._starts = held[end:], [at - end for at in self._starts if at >= end]

    def _may_start_stop(self, text: str) -> bool:
        return any(stop.text.startswith(text) for stop in self._stops)


@dataclass(frozen=True)
class Writer:
    """Writes `samples` completions of each prompt, of at most `tokens` tokens each."""

    model: nn.Module
    tokenizer: Tokenizer
    tokens: int
    sampling: Sampling
    window: int | None
    precision: str = "fp32"
    samples: int = 1

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def write(self, prompts: Sequence[Prompt]) -> list[Completion]:
        *_, completions = self.stream(prompts)
        return completions

    def stream(
        self, prompts: Sequence[Prompt], kept: Context | None = None
    ) -> Iterator[list[Completion]]:
        """Write one batch. Each item is the same list, whose completions have grown."""
        rows = [self.visible(prompt) for prompt in prompts]
        if not all(rows):
            raise UsageError("The prompt has no tokens. Give at least one word.")
        width, copies = max(map(len, rows)), range(self.samples)
        padded = torch.tensor([row + [NONE] * (width - len(row)) for row in rows])
        written = [Completion(self.tokenizer, x, self.tokens) for x in prompts for _ in copies]
        yield written
        for chunk in generate(
            self.model,
            padded.to(self.device).repeat_interleave(self.samples, dim=0),
            self.tokens,
            self.sampling,
            self.window,
            self.precision,
            samples=self.samples,
            vocab_size=self.tokenizer.vocab_size,  # a model's may be padded to a round size
            kept=kept,
        ):
            for completion, row in zip(written, chunk.tolist(), strict=True):
                for token in row:
                    completion.add(token)
            yield written
            if all(completion.ending for completion in written):
                return

    def visible(self, prompt: Prompt) -> list[int]:
        return prompt.tokens[-(self.window or 0) :]
