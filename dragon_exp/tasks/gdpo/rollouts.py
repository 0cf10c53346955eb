"""Sample answers to prompts of different lengths. A row's answer depends on no other row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.models.contracts import Replayable, Stateful, offers
from dragon_exp.tasks.lm.contexts import PREFILL, wide_initial_state, with_tensor_position
from dragon_exp.tasks.lm.generation import Sampling

# Each pass gives logits [B, vocab], and the rows that have no more prompt to read.
Passes = Iterator[tuple[Tensor, Sequence[int]]]


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)  # including the one that ends it
    logps: list[float] = field(default_factory=list)  # of each token, as it was sampled
    text: str = ""  # before the stop
    has_stopped: bool = False


def log_probabilities(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """The log-probabilities of tokens [...] under logits [..., vocab]."""
    return (logits.float() / temperature).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


@torch.no_grad()
def sample_answers(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    draws: Tensor,
    temperature: float,
    tokenizer: Tokenizer,
    stop: str | None,
    lockstep: bool = False,
) -> list[Answer]:
    """draws[b, k], in [0, 1), picks row b's k-th token. A row ends at `stop` or its last draw.

    With `lockstep`, there is one full forward pass for each column of `draws`, even after all rows
    have ended. Ranks that gather weights for each pass must all make the same number of passes.
    """
    limit, device, sampling = draws.shape[1], draws.device, Sampling(temperature)
    rows, answers = [list(prompt) for prompt in prompts], [Answer() for _ in prompts]
    decoders = [tokenizer.decoder() for _ in rows]
    for decode, row in zip(decoders, rows, strict=True):
        decode(row)  # a token's text may depend on those before it
    unfinished = set(range(len(rows)))
    with model_passes(model, rows, device, lockstep) as steps:
        for passes, (logits, ready) in enumerate(steps, start=1):
            logits = logits[:, : tokenizer.vocab_size]
            columns = torch.tensor([[len(each.tokens) % limit] for each in answers]).to(device)
            picked = sampling.pick(logits, draws.gather(1, columns))[:, 0]
            tokens = picked.tolist()
            logps = log_probabilities(logits, picked, temperature or 1).tolist()
            for index in unfinished.intersection(ready):
                answer, token = answers[index], tokens[index]
                rows[index].append(token)
                answer.tokens.append(token)
                answer.logps.append(logps[index])
                answer.text += decoders[index]([token])
                if stop and stop in answer.text:
                    answer.text, answer.has_stopped = answer.text.partition(stop)[0], True
                if answer.has_stopped or len(answer.tokens) == limit:
                    unfinished.remove(index)
            if not unfinished and (passes == limit or not lockstep):
                break
    return answers


@contextmanager
def model_passes(
    model: nn.Module, rows: list[list[int]], device: torch.device, lockstep: bool
) -> Iterator[Passes]:
    """The model's passes over `rows`. The caller appends the sampled tokens between passes."""
    if lockstep or not offers(model, Stateful):
        yield _full_passes(model, rows, device)
    else:
        with model.constant_weights() if offers(model, Replayable) else nullcontext():
            yield _passes_with_state(model, rows, device)


def _passes_with_state(model: Stateful, rows: list[list[int]], device: torch.device) -> Passes:
    """All rows are at one position, so a longer prompt is still read while other rows sample."""
    position = min(map(len, rows))
    starts: dict[tuple[int, ...], int] = {}  # a group's prompt is read once
    owners = [starts.setdefault(tuple(row[:position]), len(starts)) for row in rows]
    state = wide_initial_state(model, len(starts))
    for piece in torch.tensor(list(starts)).to(device).split(PREFILL, dim=1):
        logits, state = model.advance(piece, state)
    logits = logits[:, -1][owners]
    state = state._replace(layers=tuple(layer[owners] for layer in state.layers))
    if offers(model, Replayable):
        state = with_tensor_position(state, device)
    while True:
        yield logits, [index for index, row in enumerate(rows) if len(row) == position]
        column = torch.tensor([row[position : position + 1] or [0] for row in rows]).to(device)
        if offers(model, Replayable):
            logits = model.advance_(column, state)
        else:
            logits, state = model.advance(column, state)
        logits, position = logits[:, -1], position + 1


def _full_passes(model: nn.Module, rows: list[list[int]], device: torch.device) -> Passes:
    """Reread each row from its start. A causal model does not see the padding after a row."""
    every_row = range(len(rows))
    while True:
        width = max(map(len, rows))
        tokens = torch.tensor([row + [0] * (width - len(row)) for row in rows]).to(device)
        yield model(tokens)[list(every_row), [len(row) - 1 for row in rows]], every_row
