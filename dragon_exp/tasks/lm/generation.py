"""Sample tokens from a language model."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import autocast
from dragon_exp.hardware.graphs import GraphedFunction
from dragon_exp.models.contracts import Replayable, State, Stateful, offers

PREFILL = 1024  # prompt tokens read at once
CHUNK = 64  # tokens that a GPU writes before the host fetches them


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise UsageError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise UsageError(f"top-k must be at least 1, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.seed < 2**63:
            raise UsageError(f"The seed must be from 0 to 2^63 - 1, not {self.seed}.")

    def pick(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Tokens [B, 1] from logits [B, vocab] and a draw in [0, 1) for each row, [B, 1]."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        logits, order = logits.float(), None
        if self.top_k is not None or self.top_p is not None:
            logits, order = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.temperature != 1:
            logits = logits / self.temperature
        cumulative = logits.softmax(-1).cumsum(-1)
        total = cumulative[:, -1:]
        if self.top_p is not None:  # the first cumulative sum that reaches p
            total = torch.where(cumulative >= self.top_p, cumulative, total).amin(-1, keepdim=True)
        index = (cumulative[:, :-1] < total * (1 - uniform)).sum(-1, keepdim=True)
        return index if order is None else order.gather(-1, index)


def with_tensor_position(state: State, device: torch.device) -> State:
    """`advance_` updates the position in place. On MPS it stays on the CPU, which has fp64."""
    device = torch.device("cpu") if device.type == "mps" else device
    return state._replace(position=torch.as_tensor(state.position).to(device, copy=True))


class _Sampler:
    """Keeps a model's state and last token in fixed tensors, so a CUDA graph can replay steps."""

    def __init__(self, model: Stateful, rows: int, sampling: Sampling, device: torch.device):
        self.model, self.sampling = model, sampling
        self.in_place = offers(model, Replayable)
        self.state = model.initial_state(rows)
        if self.in_place:
            self.state = with_tensor_position(self.state, device)
        self.token = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self.draws = torch.zeros(rows, CHUNK, device=device)
        self.sampled = torch.zeros(rows, CHUNK, dtype=torch.long, device=device)
        self.column = torch.zeros(1, dtype=torch.long, device=device)
        self.run = GraphedFunction[None](device if self.in_place else torch.device("cpu"), False)

    def prefill(self, context: Tensor) -> None:
        """Reset the state, and read `context` [B, T], PREFILL tokens at a time."""
        fresh = self.model.initial_state(len(context))
        if self.in_place:
            torch._foreach_copy_(self.state.layers, fresh.layers)
            cast(Tensor, self.state.position).fill_(fresh.position)
        else:
            self.state = fresh
        for start in range(0, context.shape[1] - 1, PREFILL):
            self._advance(context[:, :-1][:, start : start + PREFILL])
        self.token.copy_(context[:, -1:])

    def sample(self, draws: Tensor) -> Tensor:
        """Sample k tokens a row, from uniform draws [B, k]."""
        self.draws[:, : draws.shape[1]] = draws
        self.column.zero_()
        for _ in range(draws.shape[1]):
            self.run(self._step)
        return self.sampled[:, : draws.shape[1]].clone()

    def _step(self) -> None:
        logits = self._advance(self.token)[:, -1]
        self.token.copy_(self.sampling.pick(logits, self.draws.index_select(1, self.column)))
        self.sampled.index_copy_(1, self.column, self.token)
        self.column.add_(1)

    def _advance(self, tokens: Tensor) -> Tensor:
        if self.in_place:
            return cast(Replayable, self.model).advance_(tokens, self.state)
        logits, self.state = self.model.advance(tokens, self.state)
        return logits


@torch.no_grad()
def generate(
    model: nn.Module,
    prompts: Tensor,
    count: int,
    sampling: Sampling,
    window: int | None = None,
    precision: str = "fp32",
) -> Iterator[Tensor]:
    """Continue prompts [B, T] by `count` tokens, which come in chunks [B, k] on the CPU.

    A model without state sees the last `window` tokens. A model with state is reset whenever it
    has read `window` tokens, and then rereads the last half of them.
    """
    device, rows = prompts.device, len(prompts)
    generator = torch.Generator().manual_seed(sampling.seed)
    sampler = _Sampler(model, rows, sampling, device) if offers(model, Stateful) else None
    context, room = prompts[:, -(window or 0) :], 0
    with ExitStack() as stack:
        if offers(model, Replayable):
            with autocast(device, precision):
                stack.enter_context(model.constant_weights())
        while count:
            # Autocast must not stay on while the caller has a chunk.
            with autocast(device, precision):
                if sampler and not room:
                    sampler.prefill(context)
                    room = window - context.shape[1] + 1 if window else count
                size = min(count, room, CHUNK if prompts.is_cuda else 1) if sampler else 1
                draws = torch.rand(size, rows, generator=generator).T.to(device)
                if sampler:
                    tokens = sampler.sample(draws)
                else:
                    tokens = sampling.pick(model(context)[:, -1], draws)
            count, room = count - size, room - size
            if window or not sampler:
                keep = (window + 1) // 2 if window and sampler else window or 0
                context = torch.cat([context, tokens], dim=1)[:, -keep:]
            yield tokens.cpu()


def continue_text(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompt: str,
    count: int,
    sampling: Sampling,
    window: int | None,
    precision: str = "fp32",
    rows: int = 1,
    stop: str | None = None,
) -> Iterator[list[str]]:
    """Stream `rows` continuations of `prompt`. Each item holds the next piece of text of each.

    A sample ends after the text `stop`, if that comes before `count` tokens.
    """
    tokens = tokenizer.encode([prompt])[0].tolist()
    if not tokens:
        raise UsageError("The prompt has no tokens. Give at least one word.")
    decoders = [tokenizer.decoder() for _ in range(rows)]
    for decode in decoders:
        decode(tokens)
    prompts = torch.tensor([tokens] * rows, device=next(model.parameters()).device)
    chunks = generate(model, prompts, count, sampling, window, precision)
    pieces = (
        [decode(row) for decode, row in zip(decoders, chunk.tolist(), strict=True)]
        for chunk in chunks
    )
    yield from _until_stop(stop, pieces, rows) if stop else pieces


def _until_stop(stop: str, pieces: Iterator[list[str]], rows: int) -> Iterator[list[str]]:
    texts = [""] * rows
    for piece in pieces:
        before = texts
        texts = ["".join((a + b).partition(stop)[:2]) for a, b in zip(before, piece, strict=True)]
        yield [text[len(old) :] for old, text in zip(before, texts, strict=True)]
        if all(stop in text for text in texts):
            return
