"""data.tokenizer=bpe: a byte-level BPE, trained once on the training text and then cached."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from filelock import FileLock
from numpy.typing import NDArray

from dragon_exp.data.chat.template_files import FoundTemplate
from dragon_exp.data.config import TextConfig, unescape
from dragon_exp.data.reading.corpus import Corpus, caching, open_corpora
from dragon_exp.data.reading.report import repeating, say
from dragon_exp.data.reading.sources import cache_folder, short_hash
from dragon_exp.data.reading.tokenizers import (
    MARKER,
    ByteTokenizer,
    HuggingFaceTokenizer,
    Tokenizer,
)
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.files import read_json, write_json

BPE_FORMAT = 1
MAX_BYTES = 2**28  # of each corpus to learn from; the trainer keeps every distinct word in memory
_SLICE = 2**16  # bytes
_MARGIN = 0.99


class _Text(NamedTuple):
    config: TextConfig
    corpus: Corpus  # as bytes
    val_fraction: float  # held out at its end; 0 if its validation text is separate


def train_bpe(texts: Iterable[str], vocab_size: int, special: Sequence[str] = ()) -> Tokenizer:
    """GPT-2's kind of tokenizer. The same texts give the same one, on any number of cores."""
    if vocab_size < 256 + len(special):
        raise UsageError(
            f"data.vocab_size must be at least {256 + len(special)}: the 256 bytes, and the "
            f"special tokens {' '.join(special)}."
        )
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = byte_level(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(special),
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    if special:  # or it would spend merges on their spelling
        pattern = re.compile("|".join(map(re.escape, special)))
        texts = (part for text in texts for part in pattern.split(text))
    made.train_from_iterator(texts, trainer)
    return HuggingFaceTokenizer(made)


def trained_bpe(
    configs: Sequence[TextConfig], vocab_size: int, template: FoundTemplate | None = None
) -> Tokenizer:
    """One BPE for the training parts of these corpora. A separator such as <|end|> is one token."""
    chat_template, markers = template or (None, [])
    separators = (t for each in configs for t in MARKER.findall(unescape(each.separator)))
    special = sorted({*separators, *markers})
    texts = [_as_bytes(config, chat_template) for config in configs]
    shares, digests = [text.val_fraction for text in texts], [text.corpus.digest for text in texts]
    recipe = [BPE_FORMAT, MAX_BYTES, vocab_size, special, shares, digests]
    cache = cache_folder(configs[0])
    file = cache / "bpe" / f"{short_hash(json.dumps(recipe))}.json"
    with caching(cache, file.parent), FileLock(file.with_suffix(".lock")):
        if not (tokenizer := _cached(file)):
            log.info(f"Training a BPE of {vocab_size:,} tokens")
            tokenizer = _train_without_validation(texts, vocab_size, special, chat_template)
            write_json(file, {"sha256": _hash(tokenizer), "tokenizer": tokenizer.definition})
            tokenizer.is_just_trained = True
    if tokenizer.vocab_size < vocab_size:
        say(
            f"The training text gives only {tokenizer.vocab_size:,} tokens, so the vocabulary has "
            f"that size and not data.vocab_size={vocab_size}."
        )
    return tokenizer


def _as_bytes(config: TextConfig, chat_template: str | None) -> _Text:
    tokenizer = ByteTokenizer().with_template(chat_template)
    with repeating():
        corpus, held_out, _ = open_corpora(replace(config, isolate_documents=False), tokenizer)
    return _Text(config, corpus, config.val_fraction if held_out is None else 0)


def _hash(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(str(tokenizer.definition).encode()).hexdigest()


def _cached(file: Path) -> Tokenizer | None:
    try:
        stored = read_json(file)
        tokenizer = HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(stored["tokenizer"]))
        return tokenizer if _hash(tokenizer) == stored["sha256"] else None
    except Exception:  # missing or damaged; the library raises plain Exceptions
        return None


def _train_without_validation(
    texts: Sequence[_Text], vocab_size: int, special: Sequence[str], chat_template: str | None
) -> Tokenizer:
    """Validation is a share of the tokens, so where it starts is known only with the tokenizer.

    So this stops a little short of that share of the bytes, and checks. If validation starts
    earlier than that, it trains again on less.
    """
    ends = [
        int(len(corpus) * (1 - share) * (_MARGIN if share else 1)) for _, corpus, share in texts
    ]
    while True:
        parts = [text.corpus.tokens[:end] for text, end in zip(texts, ends, strict=True)]
        tokenizer = train_bpe((s for part in parts for s in _sample(part)), vocab_size, special)
        tokenizer, seen = tokenizer.with_template(chat_template), list(ends)
        for index, (config, _, share) in enumerate(texts):
            if share and (allowed := _training_bytes(config, tokenizer)) < ends[index]:
                ends[index] = int(allowed * _MARGIN)
        if ends == seen:
            return tokenizer


def _training_bytes(config: TextConfig, tokenizer: Tokenizer) -> int:
    with repeating():
        tokens = open_corpora(config, tokenizer)[0].tokens
    model = json.loads(str(tokenizer.definition))
    lengths = np.zeros(tokenizer.vocab_size, np.int64)
    for token, index in model["model"]["vocab"].items():
        lengths[index] = len(token)  # a byte-level BPE spells each byte as one character
    end = int((1 - config.val_fraction) * len(tokens))
    return sum(int(lengths[tokens[:end][at : at + 2**20]].sum()) for at in range(0, end, 2**20))


def _sample(text: NDArray[Any]) -> Iterator[str]:
    """All of the text, or evenly spaced slices of it that come to `MAX_BYTES`."""

    def word_start(place: int) -> int:
        found = re.search(rb"(?<=\S)\s", text[place : place + 256].tobytes()) if place else None
        return place + found.start() if found else place

    slices = -(-len(text) // _SLICE)
    taken = min(slices, MAX_BYTES // _SLICE)
    for start in (index * slices // taken * _SLICE for index in range(taken)):
        yield text[word_start(start) : word_start(start + _SLICE)].tobytes().decode(errors="ignore")
