"""Rows of pairs, then noise, then the pairs again in another order:

    A 4 B 3 C 6   x z y   C 6 A 4 B 3

The only targets are the values of the second part. A row's keys differ and its values may repeat,
so earlier answers say nothing about a later one.
"""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import IGNORE
from dragon_exp.data.recall.config import RecallConfig
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import derive_seed


class Recall:
    """Each draw is a new row. The validation rows are the same for every seed."""

    def __init__(self, config: Config, source: StoredModel | None = None) -> None:
        self.config, self.seed = cast(RecallConfig, config.data), config.seed
        self.vocab_size = self.config.vocab_size
        self.validation_rows = max(1, self.config.val_max_tokens // self.config.pairs)
        # Two of its rows, which change if the generator does.
        rows = self.validation_batch(range(2))["inputs"].tolist()
        self.fingerprint = f"{derive_seed(self.vocab_size, rows):016x}"

    def batch(self, step: int, rows: range) -> dict[str, Tensor]:
        first = step * self.config.batch_size
        return self._batch(derive_seed("recall", self.seed, first + row) for row in rows)

    def validation_batch(self, rows: range) -> dict[str, Tensor]:
        return self._batch(derive_seed("held-out recall", row) for row in rows)

    def _batch(self, seeds: Iterable[int]) -> dict[str, Tensor]:
        tokens = np.array([self._row(seed) for seed in seeds], dtype=np.int64)
        tokens = tokens.reshape(-1, self.config.row_length + 1)
        targets, first = np.full_like(tokens[:, 1:], IGNORE), -2 * self.config.pairs + 1
        targets[:, first::2] = tokens[:, first::2]
        return {"inputs": torch.tensor(tokens[:, :-1]), "targets": torch.tensor(targets)}

    def _row(self, seed: int) -> np.ndarray:
        count, third = self.config.pairs, self.vocab_size // 3
        draw = np.random.PCG64(seed).random_raw  # NumPy keeps only the raw stream the same
        keys = draw(third).argsort(kind="stable")[:count]
        values = (draw(count) % third).astype(np.int64) + third
        order = draw(count).argsort(kind="stable")
        noise = (draw(self.config.distance) % third).astype(np.int64) + 2 * third
        pairs = np.stack([keys, values], axis=1)
        return np.concatenate([pairs.ravel(), noise, pairs[order].ravel()])

    def logit_metrics(self, logits: Tensor, batch: Any) -> dict[str, Tensor]:
        return {"accuracy": (logits.argmax(-1) == batch["targets"]).sum().float()}

    def spec_entries(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size, "row_length": self.config.row_length}

    def summary_line(self) -> str:
        return (
            f"rows of {self.config.pairs} pairs in {self.config.row_length} tokens, "
            f"{self.validation_rows:,} to validate on"
        )
