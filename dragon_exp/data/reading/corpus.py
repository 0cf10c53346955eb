"""Tokenize a corpus once, into a cache that is keyed by its content and memory-mapped."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.documents import Piece, kind_of, opened, read_pieces, read_split
from dragon_exp.data.reading.huggingface import local_folder
from dragon_exp.data.reading.sources import (
    LARGE,
    NOTES,
    cache_folder,
    content_hash,
    disk_cached,
    find_files,
    sha256,
)
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.files import read_json, sync, system_reason, write_json

CACHE_FORMAT = 1
_BATCH = 2**20  # characters tokenized at once
_SAMPLED = 256  # bytes of a large cached file that are read at every start
_FILES = ("tokens", "learned")
_LLM_C_MAGIC = (20240520).to_bytes(4, "little")  # starts the 1 KiB header of llm.c's shards

Block = tuple[NDArray[Any], NDArray[np.bool_] | None]  # tokens, and which of them are learned


@dataclass(frozen=True)
class Corpus:
    tokens: NDArray[Any]
    learned: NDArray[np.bool_] | None  # None when no token is masked
    digest: str  # of the tokens and the mask, so it does not depend on the files' format
    folder: Path
    was_cached: bool

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, span: slice) -> "Corpus":
        learned = None if self.learned is None else self.learned[span]
        return Corpus(self.tokens[span], learned, self.digest, self.folder, self.was_cached)


def open_corpus(files: Sequence[Path], config: TextConfig, tokenizer: Tokenizer) -> Corpus:
    def contents(cache: Path) -> Any:
        return [(kind_of(file), content_hash(file, cache)) for file in files]

    return _cached(contents, _file_blocks(files, config, tokenizer), config, tokenizer)


def open_split(split: str, config: TextConfig, tokenizer: Tokenizer) -> Corpus:
    """A split of data.dataset. One from the hub is cached by name, so it is fetched once."""

    def blocks() -> Iterator[Block]:
        log.info(f"Tokenizing the {split} split of {config.dataset}")
        yield from _encoded(read_split(config, split), tokenizer)

    return _cached(partial(_split_contents, split, config), blocks(), config, tokenizer)


def has_split(split: str, config: TextConfig, tokenizer: Tokenizer) -> bool:
    """Whether the token cache holds this split of data.dataset."""
    cache = cache_folder(config)
    key = _key(_split_contents(split, config, cache), config, tokenizer)
    return _is_intact(cache / "tokens" / key, cache)


def _split_contents(split: str, config: TextConfig, cache: Path) -> Any:
    source: Any = [config.dataset, config.dataset_revision]
    if folder := local_folder(config):  # the files' names decide their splits
        files = find_files(str(folder), "data.dataset")
        ours = [cache.resolve() / name for name in ("tokens", NOTES)]
        files = [file for file in files if not any(map(file.is_relative_to, ours))]
        source = {str(f.relative_to(folder)): content_hash(f, cache) for f in files}
    return [source, config.dataset_config, split, config.dataset_max_rows]


def _cached(
    contents: Callable[[Path], Any],
    blocks: Iterator[Block],
    config: TextConfig,
    tokenizer: Tokenizer,
) -> Corpus:
    """`contents` identifies the source. `blocks` is read only if the cache lacks it."""
    cache = cache_folder(config)
    try:
        (cache / "tokens").mkdir(parents=True, exist_ok=True)
        folder = cache / "tokens" / _key(contents(cache), config, tokenizer)
        was_cached = _is_intact(folder, cache)
        if not was_cached:
            with FileLock(folder.with_suffix(".lock")):  # other ranks and jobs wait for the first
                if not _is_intact(folder, cache):
                    if (folder / "meta.json").exists():
                        log.warning(f"Rebuilding the damaged token cache {folder}.")
                    _build(folder, blocks, tokenizer, cache)
    except OSError as error:
        raise UsageError(
            f"Cannot cache tokens in {cache}: {system_reason(error)}. Set data.cache_dir to a "
            "folder with room."
        ) from None
    tokens, learned = _map(folder / "tokens", _dtype(tokenizer)), _map(folder / "learned", "bool")
    digest = read_json(folder / "meta.json")["digest"]
    return Corpus(tokens, learned if len(learned) else None, digest, folder, was_cached)


def _dtype(tokenizer: Tokenizer) -> str:
    return np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<").str


def _map(file: Path, dtype: str) -> NDArray[Any]:
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.empty(0, dtype)


def _is_intact(folder: Path, cache: Path) -> bool:
    def read_digest() -> str:
        with (folder / "tokens").open("rb") as file:
            return _digest(hashlib.file_digest(file, "sha256"), folder)

    try:
        recorded: str = read_json(folder / "meta.json")["digest"]
        return recorded == _cached_digest(folder, cache, read_digest)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _digest(of_tokens: Any, folder: Path) -> str:
    of_tokens.update(sha256(folder / "learned").encode())
    return str(of_tokens.hexdigest())


def _cached_digest(folder: Path, cache: Path, digest: Callable[[], str]) -> str:
    """Hash a large corpus again only if its size, times or a sample of its bytes changed."""
    files = [folder / name for name in _FILES]
    if files[0].stat().st_size < LARGE:
        return digest()
    mapped = (_map(file, "u1") for file in files)
    sample = b"".join(each[:: len(each) // _SAMPLED + 1].tobytes() for each in mapped)
    return disk_cached(f"digest {sample.hex()}", files, cache, digest)


def _key(contents: Any, config: TextConfig, tokenizer: Tokenizer) -> str:
    fields = [config.text_field, config.prompt_field, config.completion_field]
    recipe = [CACHE_FORMAT, config.encoding, config.separator, fields, tokenizer.definition]
    return hashlib.sha256(json.dumps([recipe, contents]).encode()).hexdigest()[:32]


def _build(folder: Path, blocks: Iterator[Block], tokenizer: Tokenizer, cache: Path) -> None:
    """Write the tokens, then meta.json, whose presence says that they are complete."""
    dtype = _dtype(tokenizer)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    digest, written, masked = hashlib.sha256(), 0, False
    try:
        with (folder / "tokens").open("wb") as out, (folder / "learned").open("wb") as mask:
            for tokens, learned in blocks:
                data = tokens.astype(dtype).tobytes()
                out.write(data)
                digest.update(data)
                if learned is not None and not masked:  # the first prompt; nothing before is masked
                    masked = True
                    for start in range(0, written, _BATCH):
                        mask.write(b"\1" * min(_BATCH, written - start))
                if masked:
                    mask.write(b"\1" * len(tokens) if learned is None else learned.tobytes())
                written += len(tokens)
        sizes = {name: (folder / name).stat().st_size for name in _FILES}
        for name in sizes:
            sync(folder / name)
        whole = _cached_digest(folder, cache, lambda: _digest(digest, folder))
        write_json(folder / "meta.json", {"dtype": dtype, "bytes": sizes, "digest": whole})
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _file_blocks(
    files: Sequence[Path], config: TextConfig, tokenizer: Tokenizer
) -> Iterator[Block]:
    size = sum(file.stat().st_size for file in files)
    log.info(f"Tokenizing {size / 1e6:,.1f} MB in {len(files):,} file{'s' * (len(files) > 1)}")
    binary = [file for file in files if kind_of(file) == "tokens"]
    if binary and len(binary) < len(files):
        raise UsageError(f"{binary[0]} holds tokens, among files of text. Use a glob for one kind.")
    if {"table", "text"} <= {kind_of(file) for file in files}:  # a data set's README, most likely
        text = next(file for file in files if kind_of(file) == "text")
        raise UsageError(
            f"{text} is plain text, among Parquet files. Use a glob for one kind, or give a data "
            "set's folder as data.dataset, which also keeps its splits apart."
        )
    for file in binary:
        yield from _stored_tokens(file, config, tokenizer)
    if not binary:
        yield from _encoded(read_pieces(files, config), tokenizer)


def _encoded(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Block]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 32  # a short piece costs memory too
        if size >= _BATCH:
            yield _encode(batch, tokenizer)
            batch, size = [], 0
    if batch:
        yield _encode(batch, tokenizer)


def _encode(pieces: Sequence[Piece], tokenizer: Tokenizer) -> Block:
    parts = tokenizer.encode([piece.text for piece in pieces])
    flags = [piece.learned for piece in pieces]
    learned = None if all(flags) else np.repeat(flags, [len(part) for part in parts])
    return np.concatenate(parts), learned


def _stored_tokens(file: Path, config: TextConfig, tokenizer: Tokenizer) -> Iterator[Block]:
    """nanoGPT's format: nothing but little-endian uint16."""
    with opened(file, None) as stream:
        stream.seek(1024 if stream.read(4) == _LLM_C_MAGIC else 0)
        while data := stream.read(2**24):
            if len(data) % 2:
                raise UsageError(f"{file} has an odd size, so it is not a file of uint16 tokens.")
            tokens = np.frombuffer(data, dtype="<u2")
            if tokens.max() >= tokenizer.vocab_size:
                raise UsageError(
                    f"{file} has the token {tokens.max()}, but data.tokenizer={config.tokenizer} "
                    f"has only {tokenizer.vocab_size}. Name the tokenizer that wrote it; nanoGPT's "
                    "is openai-community/gpt2."
                )
            yield tokens, None
