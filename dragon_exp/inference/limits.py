"""The limits on `generate`'s arguments. They are checked before torch is imported."""

from dragon_exp.errors import UsageError, require_unicode

MOST_SAMPLES = 2**16
MOST_TOKENS = 2**24  # over all samples, since their text is held in memory


def check_generation(prompt: str, tokens: int, samples: int, window: int | None) -> None:
    require_unicode(prompt, "The prompt")
    for name, value, least, most in (
        ("tokens", tokens, 0, MOST_TOKENS),
        ("samples", samples, 1, MOST_SAMPLES),
        ("window", window, 1, 2**31),
    ):
        if value is not None and not least <= value <= most:
            limit = f"at least {least}" if value < least else f"at most {most:,}"
            raise UsageError(f"{name} must be {limit}, not {value}.")
    if samples * (len(prompt) + tokens) > MOST_TOKENS + len(prompt):
        raise UsageError(
            f"{samples:,} samples of this prompt and {tokens:,} tokens are over the limit of "
            f"{MOST_TOKENS:,} tokens in all. Lower --samples or --tokens."
        )
