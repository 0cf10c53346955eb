"""A corpus as windows of tokens, each with the next tokens as targets."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dragon_exp.config.schema import Config, Stretches
from dragon_exp.data.chat.template import compiled
from dragon_exp.data.config import TextConfig, unescape
from dragon_exp.data.contracts import IGNORE, STARTS
from dragon_exp.data.order import locate
from dragon_exp.data.reading.choose_tokenizer import choose_tokenizer, needs_new_bpe
from dragon_exp.data.reading.corpus import Corpus, open_corpora
from dragon_exp.data.reading.sources import short_hash
from dragon_exp.data.reading.tokenizers import ByteTokenizer, Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import derive_seed


class HeldOutText:
    """Validation rows, in which every target counts once. The last row is padded and masked.

    A row is one window of `seq_len` tokens, or for a streamed task a stretch of consecutive
    windows.
    """

    def __init__(
        self,
        corpus: Corpus,
        config: TextConfig,
        tokenizer: Tokenizer,
        stretches: Stretches | None = None,
    ) -> None:
        self.held_out = corpus[: config.val_max_tokens + 1]
        self.seq_len, self.tokenizer, self.separator = config.seq_len, tokenizer, config.separator
        self.vocab_size = tokenizer.vocab_size
        windows = max(1, -(-(len(self.held_out) - 1) // config.seq_len))
        wanted = stretches.val if stretches else 1
        self.val_stretch = min(wanted, windows)
        self.validation_rows = -(-windows // self.val_stretch)

    def validation_batch(self, rows: range) -> dict[str, Tensor]:
        length = self.val_stretch * self.seq_len
        return windows_at(self.held_out, [row * length for row in rows], length)

    @cached_property
    def validation_bytes(self) -> int:
        """The length of the targets' text. A marker that ends a document or a turn is not text."""
        targets, tokenizer = self.held_out[1:], self.tokenizer
        counted = targets.tokens if targets.learned is None else targets.tokens[targets.learned]
        size, markers = tokenizer.count_bytes(counted), {unescape(self.separator).strip()}
        if targets.learned is not None:
            with suppress(UsageError):  # the template may be one that no text here has used
                markers.add(compiled(tokenizer.chat_template).end_of_turn.strip())
        text = tokenizer.decode(counted.tolist()) if any(markers) else ""
        for marker in filter(None, markers):
            if times := text.count(marker):
                size -= times * tokenizer.count_bytes(np.array(tokenizer.encode(marker)))
        return size


class TextDataset(HeldOutText):
    """An epoch is a seeded permutation of the training stretches, at a seeded offset.

    A row reads its stretch in order, a window a step. By default a stretch is one window.
    """

    def __init__(
        self,
        config: TextConfig,
        seed: int,
        tokenizer: Tokenizer,
        stretches: Stretches | None = None,
    ) -> None:
        key = "path" if config.dataset is None else "dataset"
        source = f"data.{key}={getattr(config, key)}" if getattr(config, key) else "The corpus"
        corpus, held_out, val_source = open_corpora(config, tokenizer)
        self.corpora, self.warnings = [corpus], list[str]()
        if len(corpus) == 0:
            raise UsageError(f"{source} is empty. Give a {key} that has text.")
        if held_out is None:
            split = int((1 - config.val_fraction) * len(corpus))
            self.train, held_out = corpus[:split], corpus[split:]
        else:
            self.train = corpus
            self.corpora.append(held_out)
        if len(self.train) <= config.seq_len:
            raise UsageError(
                f"{source} is too short: {len(self.train)} tokens to train on, and a row needs "
                f"{config.seq_len + 1}. Give more text, or lower data.seq_len."
            )
        super().__init__(held_out, config, tokenizer, stretches)
        require_targets(self.train, f"{source} has only prompts", "Give it completions.")
        require_targets(
            self.held_out,
            f"{val_source} is short" if val_source else "The validation text is too short",
            "Give more text, or raise data.val_fraction or data.val_max_tokens.",
        )
        if corpus.starts is not None and not corpus.starts[1:].any():
            self.warnings.append(
                f"{source} is one document, so data.isolate_documents separates nothing in it. If "
                "a special token ends its documents, make that token data.separator."
            )
        self.seed, self.batch_size = seed, config.batch_size
        windows = max(1, len(self.train) // self.seq_len - 1)  # leaves room for any offset
        self.stretch = _stretch(stretches, windows, self.batch_size, source) if stretches else 1
        self.windows = self.training_rows = windows - windows % self.stretch
        parts = [tokenizer.definition, *(each.digest for each in self.corpora)]
        self.fingerprint = short_hash(repr(parts))

    def position(self, step: int) -> int:
        """How many tokens of its stretch each row has read before this step."""
        return step % self.stretch * self.seq_len

    def batch(self, step: int, rows: range) -> dict[str, Tensor]:
        first = step // self.stretch * self.batch_size
        return self.windows_of([first + row for row in rows], step)

    def windows_of(self, draws: Sequence[int], step: int) -> dict[str, Tensor]:
        """What `step` reads of these stretches, which are numbered in the order of training."""
        places = [locate(self.seed, self.windows // self.stretch, draw) for draw in draws]
        slack = len(self.train) - self.windows * self.seq_len
        offsets = {e: derive_seed("offset", self.seed, e) % slack for e in {e for e, _ in places}}
        length, position = self.stretch * self.seq_len, self.position(step)
        starts = [offsets[epoch] + stretch * length + position for epoch, stretch in places]
        return windows_at(self.train, starts, self.seq_len)

    def spec_entries(self) -> dict[str, Any]:
        entries: dict[str, Any] = {
            "vocab_size": self.vocab_size,
            "train_tokens": len(self.train),
            "val_tokens": len(self.held_out),
            "windows_per_epoch": self.windows,
        }
        if self.stretch > 1 or self.val_stretch > 1:
            entries |= {"stretch": self.stretch, "val_stretch": self.val_stretch}
        return entries | ({"warnings": self.warnings} if self.warnings else {})

    def summary_line(self) -> str:
        return f"{len(self.train):,} tokens to train on, {len(self.held_out):,} to validate on"

    def prepare_cache(self, accelerator: str) -> dict[str, Any]:
        was_cached = all(corpus.was_cached for corpus in self.corpora)  # opening them has filled it
        return {"cached": was_cached, "cache": str(self.corpora[0].folder)}


class BlankText:
    """For `plan`: batches of zeros with the shapes of real ones, so that no text is read."""

    fingerprint = ""

    def __init__(self, config: Config, source: StoredModel | None) -> None:
        data = cast(TextConfig, config.data)
        is_untrained = needs_new_bpe(data, source)  # training it would read the text
        self.tokenizer = ByteTokenizer() if is_untrained else choose_tokenizer(data, source)
        self.seq_len, self._isolates = data.seq_len, data.isolate_documents
        self.vocab_size = data.vocab_size if is_untrained else self.tokenizer.vocab_size
        self.validation_rows = -(-data.val_max_tokens // data.seq_len)
        # A longer stretch takes no more memory, since it is read a window at a time.
        self._val_windows = min(2, self.validation_rows) if config.task.stretches else 1

    def position(self, step: int) -> int:
        return step % 2 * self.seq_len

    def batch(self, step: int, rows: range, windows: int = 1) -> dict[str, Tensor]:
        row = torch.zeros(1, windows * self.seq_len, dtype=torch.int64)
        one = {"inputs": row, "targets": row.clone()}
        if self._isolates:
            one[STARTS] = row > 0
        return {name: x.expand(len(rows), -1) for name, x in one.items()}

    def validation_batch(self, rows: range) -> dict[str, Tensor]:
        return self.batch(0, rows, self._val_windows)


def _stretch(stretches: Stretches, windows: int, rows: int, source: str) -> int:
    """Windows in a stretch. If the corpus has fewer stretches than rows, rows overlap."""
    stretch = stretches.train or max(2, windows // rows)
    if stretch > windows:
        key = "task.stretch" if stretches.train else "task=lm_stream"
        raise UsageError(
            f"{source} is too short: {key} needs {stretch} windows to train on, and it has "
            f"{windows}. Give more text, or lower task.stretch or data.seq_len."
        )
    return stretch


def require_targets(corpus: Corpus, problem: str, fix: str) -> None:
    if len(corpus) < 2 or (corpus.learned is not None and not corpus.learned[1:].any()):
        raise UsageError(f"{problem}: there is no token to predict. {fix}")


def windows_at(corpus: Corpus, starts: list[int], length: int) -> dict[str, Tensor]:
    places = np.array(starts)[:, None] + np.arange(length + 1)
    counted = places < len(corpus)
    places = np.minimum(places, len(corpus) - 1)
    tokens = corpus.tokens[places].astype(np.int64)
    if corpus.learned is not None:
        counted &= corpus.learned[places]
    batch = {
        "inputs": torch.from_numpy(tokens[:, :-1].copy()),
        "targets": torch.from_numpy(np.where(counted, tokens, IGNORE)[:, 1:].copy()),
    }
    if corpus.starts is not None:
        batch[STARTS] = torch.from_numpy(corpus.starts[places[:, :-1]])
    return batch
