"""A corpus as windows of tokens, each with the next tokens as targets."""

import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dragon_exp.config.model import TextConfig
from dragon_exp.data.contracts import IGNORE
from dragon_exp.data.corpus import Corpus, open_corpus, open_split
from dragon_exp.data.documents import kind_of
from dragon_exp.data.order import locate
from dragon_exp.data.sources import corpus_files, find_files
from dragon_exp.data.tokenizers import Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.seeds import derive_seed


class HeldOutText:
    """Consecutive windows in which every target counts once. The last is padded and masked."""

    def __init__(self, corpus: Corpus, config: TextConfig, tokenizer: Tokenizer) -> None:
        self.held_out = corpus[: config.val_max_tokens + 1]
        self.seq_len, self.tokenizer = config.seq_len, tokenizer
        self.vocab_size = tokenizer.vocab_size
        self.validation_rows = -(-(len(self.held_out) - 1) // config.seq_len)

    def validation_batch(self, rows: range) -> dict[str, Tensor]:
        return _windows(self.held_out, [row * self.seq_len for row in rows], self.seq_len)

    @cached_property
    def validation_bytes(self) -> int:
        targets = self.held_out[1:]
        counted = targets.tokens if targets.learned is None else targets.tokens[targets.learned]
        return self.tokenizer.count_bytes(counted)


class TextDataset(HeldOutText):
    """An epoch is a seeded permutation of the training windows, at a seeded offset."""

    def __init__(self, config: TextConfig, seed: int, tokenizer: Tokenizer) -> None:
        key = "path" if config.dataset is None else "dataset"
        source = f"data.{key}={getattr(config, key)}" if getattr(config, key) else "The corpus"
        corpus, held_out, val_source = _open_corpora(config, tokenizer)
        self.corpora = [corpus]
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
        super().__init__(held_out, config, tokenizer)
        require_targets(self.train, f"{source} has only prompts", "Give it completions.")
        require_targets(
            self.held_out,
            f"{val_source} is short" if val_source else "The validation text is too short",
            "Give more text, or raise data.val_fraction or data.val_max_tokens.",
        )
        self.seed, self.batch_size = seed, config.batch_size
        self.windows = max(1, len(self.train) // self.seq_len - 1)  # leaves room for any offset
        parts = [tokenizer.definition, *(each.digest for each in self.corpora)]
        self.fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def batch(self, step: int, rows: range) -> dict[str, Tensor]:
        places = [locate(self.seed, self.windows, step * self.batch_size + row) for row in rows]
        slack = len(self.train) - self.windows * self.seq_len
        offsets = {e: derive_seed("offset", self.seed, e) % slack for e in {e for e, _ in places}}
        starts = [offsets[epoch] + window * self.seq_len for epoch, window in places]
        return _windows(self.train, starts, self.seq_len)


def _open_corpora(config: TextConfig, tokenizer: Tokenizer) -> tuple[Corpus, Corpus | None, str]:
    """What to train on; and what to validate on, with its name, if that is separate."""
    if config.dataset is None:
        files, val_files = corpus_files(config)
        _check_fields(config, [*files, *(val_files or [])])
        corpus = open_corpus(files, config, tokenizer)
    else:
        val_files = (
            None if config.val_path is None else find_files(config.val_path, "data.val_path")
        )
        if split := config.dataset_val_split:  # first, since a wrong name must not cost hours
            held_out = open_split(split, config, tokenizer)
            return open_split(config.dataset_split, config, tokenizer), held_out, f"Split {split}"
        corpus = open_split(config.dataset_split, config, tokenizer)
    if val_files is None:
        return corpus, None, ""
    return corpus, open_corpus(val_files, config, tokenizer), str(val_files[0])


def _check_fields(config: TextConfig, files: list[Path]) -> None:
    """Someone who names a field expects records, and would train on a CSV's raw lines unawares."""
    if not any(kind_of(file) in ("records", "table") for file in files):
        for key in ("text_field", "prompt_field", "completion_field"):
            if getattr(config, key) != getattr(TextConfig(), key):
                raise UsageError(
                    f"data.{key} is set, but {files[0]} has no fields: only .jsonl and .parquet "
                    "files do. Rename the file, or for CSV give its folder as data.dataset."
                )


def require_targets(corpus: Corpus, problem: str, fix: str) -> None:
    if len(corpus) < 2 or (corpus.learned is not None and not corpus.learned[1:].any()):
        raise UsageError(f"{problem}: there is no token to predict. {fix}")


def _windows(corpus: Corpus, starts: list[int], length: int) -> dict[str, Tensor]:
    places = np.array(starts)[:, None] + np.arange(length + 1)
    counted = places < len(corpus)
    places = np.minimum(places, len(corpus) - 1)
    tokens = corpus.tokens[places].astype(np.int64)
    if corpus.learned is not None:
        counted &= corpus.learned[places]
    return {
        "inputs": torch.from_numpy(tokens[:, :-1].copy()),
        "targets": torch.from_numpy(np.where(counted, tokens, IGNORE)[:, 1:].copy()),
    }
