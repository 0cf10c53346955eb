"""A mixture as one dataset. Each row is a window of one source."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, permutations
from typing import Any, cast

import torch
from torch import Tensor

from dragon_exp.config.schema import Config
from dragon_exp.data.config import TextConfig
from dragon_exp.data.mixture.usage import (
    Sizes,
    describe_usage,
    interleaving,
    noted_sizes,
    source_files,
)
from dragon_exp.data.reading.sources import short_hash
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.data.source_keys import about_source
from dragon_exp.data.text import TextDataset, windows_at
from dragon_exp.errors import UsageError
from dragon_exp.seeds import derive_seed


class Mixture:
    """Each source goes through its own epochs, in an order that no other source affects."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        data = cast(TextConfig, config.data)
        self.config, self.tokenizer, self.vocab_size = config, tokenizer, tokenizer.vocab_size
        self._warnings = _check_held_out(data)
        self.sources: dict[str, TextDataset] = {}
        for name in sorted(data.sources):
            seed, stretches = derive_seed("source", config.seed, name), config.task.stretches
            with about_source(name, data.sources[name]):
                self.sources[name] = TextDataset(data.of_source(name), seed, tokenizer, stretches)
        self._warnings += [each for text in self.sources.values() for each in text.warnings]
        self.validation_parts = self.sources
        self._texts, self._order = list(self.sources.values()), interleaving(config)
        self.seq_len, self.stretch = data.seq_len, self._texts[0].stretch
        self.training_rows = sum(
            text.training_rows
            for name, text in self.sources.items()
            if data.sources[name].is_trained
        )
        self._first_rows = [0, *accumulate(text.validation_rows for text in self._texts)]
        self.validation_rows = self._first_rows[-1]
        self.fingerprint = self.fingerprint_of(self.sources)

    def fingerprint_of(self, names: Iterable[str]) -> str:
        """The fingerprint that a mixture of only these sources would have."""
        parts = [(name, self.sources[name].fingerprint) for name in sorted(names)]
        return short_hash(repr(parts))

    def position(self, step: int) -> int:
        return self._texts[0].position(step)

    def batch(self, step: int, rows: range) -> dict[str, Tensor]:
        first = step // self.stretch * self.config.data.batch_size
        wanted = defaultdict[int, dict[int, int]](dict)  # by source: its draw for each place
        for place, row in enumerate(rows):
            source, draw = self._order.locate(first + row)
            wanted[source][place] = draw
        parts = [self._texts[each].windows_of([*wanted[each].values()], step) for each in wanted]
        in_order = torch.tensor([place for draws in wanted.values() for place in draws]).argsort()
        return {name: x[in_order] for name, x in _concatenated(parts).items()}

    def validation_batch(self, rows: range) -> dict[str, Tensor]:
        """Rows of all sources' validation sets in turn. A run reads `validation_parts` instead."""
        longest, parts = max(text.val_stretch for text in self._texts) * self.seq_len, []
        for row in rows:
            source = bisect_right(self._first_rows, row) - 1
            text = self._texts[source]
            start = (row - self._first_rows[source]) * text.val_stretch * self.seq_len
            parts.append(windows_at(text.held_out, [start], longest))
        return _concatenated(parts)

    @cached_property
    def validation_bytes(self) -> int:
        return sum(text.validation_bytes for text in self._texts)

    @property
    def sizes(self) -> Sizes:
        return {
            name: {"train_tokens": len(text.train), "val_tokens": len(text.held_out)}
            for name, text in self.sources.items()
        }

    def spec_entries(self) -> dict[str, Any]:
        usage = describe_usage(self.config, self.sizes)
        noted_sizes(cast(TextConfig, self.config.data), lambda _: self.sizes)  # for `plan`
        return {
            "vocab_size": self.vocab_size,
            "train_tokens": sum(len(text.train) for text in self._texts),
            "val_tokens": sum(len(text.held_out) for text in self._texts),
            "windows_per_epoch": self.training_rows,
            **usage,
            "warnings": [*self._warnings, *usage["warnings"]],
        }

    def summary_line(self) -> str:
        return "; ".join(
            f"{name}: {each['epochs']:.3g} epochs of {each['train_tokens']:,} tokens"
            for name, each in describe_usage(self.config, self.sizes)["sources"].items()
        )

    def prepare_cache(self, accelerator: str) -> dict[str, Any]:
        caches = {name: text.prepare_cache(accelerator) for name, text in self.sources.items()}
        sources = self.spec_entries()["sources"]
        return {
            "cached": all(each["cached"] for each in caches.values()),
            "cache": str(self._texts[0].corpora[0].folder.parent),
            "sources": {name: sources[name] | caches[name] for name in sources},
        }


def _concatenated(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def _check_held_out(data: TextConfig) -> list[str]:
    """Refuse a source that trains on another's validation file. Returns a warning if it might."""
    files, warnings = source_files(data), []
    for name, other in permutations(files, 2):
        trained, (read, held_out) = files[name][0], files[other]
        if not data.sources[name].is_trained:
            continue
        if shared := trained & held_out:
            raise UsageError(
                f"data.sources.{name} would train on {min(shared)}, which data.sources.{other} "
                f"validates on. Leave that file out of data.sources.{name}.path."
            )
        fractions = {data.of_source(each).val_fraction for each in (name, other)}
        holds_out_the_same = files[name] == files[other] and len(fractions) == 1
        if not held_out and (shared := trained & read) and not holds_out_the_same:
            warnings.append(
                f"The sources {name} and {other} both read {min(shared)}, so val/{other}/loss may "
                f"be of text that is trained on. Set data.sources.{other}.val_path."
            )
    return warnings
