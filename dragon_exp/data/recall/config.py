"""The keys of `data=recall`."""

from dataclasses import dataclass
from typing import Any

from dragon_exp.config.fields import result
from dragon_exp.config.schema import Config, DataConfig
from dragon_exp.data.config import MAX_STEP_TOKENS
from dragon_exp.errors import UsageError


@dataclass
class RecallConfig(DataConfig):
    name: str = "recall"
    pairs: int = result(8, "Pairs of a key and a value in a row; each is asked for.", least=1)
    distance: int = result(
        0, "Tokens of noise between the pairs and the questions.", least=0, most=2**24
    )
    vocab_size: int = result(
        192, "A third each are keys, values and noise.", least=6, most=3 * 2**18
    )
    val_max_tokens: int = result(4096, "The most targets to validate on, in whole rows.", least=1)

    implementation = "dragon_exp.data.recall.dataset.Recall"
    fingerprint_mismatch = "the rows differ (data.pairs, distance or vocab_size)"

    @property
    def row_length(self) -> int:
        return 4 * self.pairs + self.distance - 1

    def apply_eval_flags(self, path: str | None, keys: dict[str, Any]) -> None:
        others = {key: value for key, value in keys.items() if key != "val_max_tokens"}
        super().apply_eval_flags(path, others)
        self.val_max_tokens = keys.get("val_max_tokens", self.val_max_tokens)

    def check(self, config: Config) -> None:
        if self.vocab_size % 3:
            raise UsageError(f"data.vocab_size ({self.vocab_size}) must be a multiple of 3.")
        if self.pairs > self.vocab_size // 3:
            raise UsageError(
                f"data.pairs ({self.pairs}) needs as many different keys. Lower it, or train with "
                f"data.vocab_size={3 * self.pairs} or more."
            )
        if self.batch_size * self.row_length > MAX_STEP_TOKENS:
            raise UsageError(
                f"A step would have over {MAX_STEP_TOKENS:,} tokens. Lower data.batch_size or "
                "data.distance."
            )


CHOICES = [RecallConfig]
