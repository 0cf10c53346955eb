"""Sample tokens from a language model."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dragon_exp.data.tokenizers import Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.models.contracts import Stateful
from dragon_exp.runtime.devices import autocast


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
        if self.top_p is not None:  # the first sum that reaches p
            total = torch.where(cumulative >= self.top_p, cumulative, total).amin(-1, keepdim=True)
        place = (cumulative[:, :-1] < total * (1 - uniform)).sum(-1, keepdim=True)
        return place if order is None else order.gather(-1, place)


@torch.no_grad()
def generate(
    model: nn.Module,
    prompts: Tensor,
    count: int,
    sampling: Sampling,
    window: int,
    precision: str = "fp32",
) -> Iterator[Tensor]:
    """Continue prompts [B, T] by `count` tokens, which come in chunks [B, k] on the CPU.

    A model without state sees the last `window` tokens.
    """
    generator = torch.Generator().manual_seed(sampling.seed)
    state = model.initial_state(len(prompts)) if isinstance(model, Stateful) else None
    context = prompts
    for _ in range(count):
        with autocast(prompts.device, precision):
            if isinstance(model, Stateful) and state is not None:
                logits, state = model.advance(context, state)
            else:
                logits = model(context[:, -window:])
        uniform = torch.rand(len(prompts), 1, generator=generator).to(prompts.device)
        token = sampling.pick(logits[:, -1], uniform)
        context = token if state is not None else torch.cat([context[:, -window:], token], 1)
        yield token.cpu()


def continue_text(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompt: str,
    count: int,
    sampling: Sampling,
    window: int,
    precision: str = "fp32",
) -> Iterator[str]:
    """The text after `prompt`, as it is written."""
    tokens = tokenizer.encode([prompt])[0].tolist()
    if not tokens:
        raise UsageError("The prompt has no tokens. Give at least one word.")
    decode = tokenizer.decoder()
    decode(tokens)
    prompts = torch.tensor([tokens], device=next(model.parameters()).device)
    for chunk in generate(model, prompts, count, sampling, window, precision):
        yield decode(chunk[0].tolist())
