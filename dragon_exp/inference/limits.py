"""The arguments of `generate`, and their limits. They are checked before torch is imported."""

from collections.abc import Sequence
from dataclasses import dataclass

from dragon_exp.errors import UsageError, require_unicode

MOST_SAMPLES = 2**16
MOST_TOKENS = 2**24  # over all samples, since their text is held in memory
BATCH_SIZE = 16


@dataclass(frozen=True)
class Request:
    tokens: int
    samples: int = 1
    window: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    batch_size: int = BATCH_SIZE  # prompts at once

    def __post_init__(self) -> None:
        for name, least, most in (
            ("tokens", 0, MOST_TOKENS),
            ("samples", 1, MOST_SAMPLES),
            ("window", 1, 2**31),
            ("batch_size", 1, MOST_SAMPLES),
        ):
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                limit = f"at least {least}" if value < least else f"at most {most:,}"
                raise UsageError(f"{name.replace('_', ' ')} must be {limit}, not {value}.")
        for text in self.stop_texts:
            if not text:
                raise UsageError("A stop is empty, so it would end every text at once. Remove it.")
            require_unicode(text, "The stop")

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def check_prompts(self, prompts: Sequence[str]) -> None:
        for prompt in prompts:
            require_unicode(prompt, "The prompt")
        read, rows = sum(map(len, prompts)), len(prompts) * self.samples
        if (self.samples - 1) * read + rows * self.tokens > MOST_TOKENS:
            raise UsageError(
                f"{rows:,} samples of {self.tokens:,} tokens, with their prompts, are over the "
                f"limit of {MOST_TOKENS:,} tokens in all. Lower --samples or --tokens."
            )
