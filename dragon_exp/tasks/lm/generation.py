"""Sample tokens from a language model."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import autocast, varying_lengths
from dragon_exp.hardware.graphs import GraphedFunction
from dragon_exp.models.contracts import Replayable, offers
from dragon_exp.tasks.lm.contexts import Context, new_context

CHUNK = 64  # tokens that a GPU writes before the host fetches them
NONE = -1  # in place of a token, in a row that is shorter than others
COLDEST = 1e-20  # a lower temperature is greedy: dividing by it could overflow fp32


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
        if self.temperature < COLDEST:
            return logits.argmax(-1, keepdim=True)
        logits, order = logits.float(), None
        if self.top_k is not None or self.top_p is not None:
            logits, order = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.temperature != 1:
            logits = logits / min(self.temperature, 1 / COLDEST)
        cumulative = logits.softmax(-1).cumsum(-1)
        total = cumulative[:, -1:]
        if self.top_p is not None:  # the first cumulative sum that reaches p
            total = torch.where(cumulative >= self.top_p, cumulative, total).amin(-1, keepdim=True)
        index = (cumulative[:, :-1] < total * (1 - uniform)).sum(-1, keepdim=True)
        return index if order is None else order.gather(-1, index)


class _Sampler:
    """Keeps the last token and the draws in fixed tensors, so a CUDA graph can replay steps."""

    def __init__(self, context: Context, sampling: Sampling, vocab_size: int | None) -> None:
        self.context, self.sampling, self.vocab_size = context, sampling, vocab_size
        rows, device = context.rows, context.device
        self.token = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self.draws = torch.zeros(rows, CHUNK, device=device)
        self.sampled = torch.zeros(rows, CHUNK, dtype=torch.long, device=device)
        self.column = torch.zeros(1, dtype=torch.long, device=device)
        self.run = GraphedFunction[None](device if context.in_place else torch.device("cpu"), False)

    def start_after(self, text: Tensor) -> None:
        self.context.move_to(text[:, :-1])
        self.token.copy_(text[:, -1:])

    def sample(self, draws: Tensor, given: Tensor) -> Tensor:
        """Sample k tokens a row, from uniform draws [B, k]. A token in `given` takes precedence."""
        self.draws[:, : draws.shape[1]] = draws
        self.sampled.fill_(NONE)[:, : given.shape[1]] = given
        self.column.zero_()
        for _ in range(draws.shape[1]):
            self.context.make_room()
            self.run(self._step)
        return self.sampled[:, : draws.shape[1]].clone()

    def _step(self) -> None:
        logits = self.context.read_one(self.token)[:, : self.vocab_size]
        picked = self.sampling.pick(logits, self.draws.index_select(1, self.column))
        given = self.sampled.index_select(1, self.column)
        torch.where(given == NONE, picked, given, out=self.token)
        self.sampled.index_copy_(1, self.column, self.token)
        self.column.add_(1)


@torch.no_grad()
def generate(
    model: nn.Module,
    prompts: Tensor,
    count: int,
    sampling: Sampling,
    window: int | None = None,
    precision: str = "fp32",
    *,
    samples: int | None = None,
    vocab_size: int | None = None,
    kept: Context | None = None,
) -> Iterator[Tensor]:
    """Continue prompts [B, T] by `count` tokens, which come in chunks [B, k] on the CPU.

    A model with a state or a cache is reset whenever it has read `window` tokens, and then rereads
    the last half of them. Any other model sees the last `window` tokens.

    A shorter prompt ends in NONE, and then none may be longer than `window`. All rows are at one
    position, so no model needs a mask: a longer prompt is still read while other rows sample. The
    chunks have NONE before and after a row's own tokens.

    Row b takes the random draws of sample b modulo `samples`. Only tokens below `vocab_size` are
    sampled. `kept` is a context that outlasts the call, so that the next call need not reread.
    """
    device, rows = prompts.device, len(prompts)
    prompts = prompts[:, -(window or 0) :]
    lengths = (prompts != NONE).sum(1, keepdim=True).cpu()
    shortest = int(lengths.min())
    text, given = prompts[:, :shortest], prompts[:, shortest:]
    generator = torch.Generator().manual_seed(sampling.seed)
    draws = torch.rand(count, samples or rows, generator=generator)
    owners = torch.arange(rows)[:, None] % (samples or rows)
    context = kept or new_context(model, rows, device)
    sampler = _Sampler(context, sampling, vocab_size)
    # A kept context must not read past the token at which the caller stops.
    most = CHUNK if prompts.is_cuda and context.in_place and not kept else 1
    done, steps, room = 0, count and count + given.shape[1], 0
    with ExitStack() as stack:
        if offers(model, Replayable):
            with autocast(device, precision):
                stack.enter_context(model.constant_weights())
        while done < steps:
            # These settings must be undone before the caller gets a chunk.
            with autocast(device, precision), varying_lengths():
                if not room:
                    if window and done:
                        text = text[:, -((window + 1) // 2 if context.remembers else window) :]
                    sampler.start_after(text)
                    room = window - text.shape[1] + 1 if window else steps
                size, context.known = min(steps - done, room, most), None
                places = torch.arange(done, done + size) + shortest - lengths  # in each row's own
                uniform = draws[places.clamp(0, count - 1), owners]
                tokens = sampler.sample(uniform, given[:, done : done + size])
            done, room = done + size, room - size
            if window or kept:
                text = torch.cat([text, tokens], dim=1)
                context.known = text[:, :-1]
            yield tokens.cpu().masked_fill((places < 0) | (places >= count), NONE)
