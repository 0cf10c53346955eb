"""Tokenize a corpus once, into a cache that is keyed by its content and memory-mapped."""

import hashlib
import json
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from dragon_exp.data.config import READER_VERSION, TextConfig
from dragon_exp.data.reading import version1
from dragon_exp.data.reading.blocks import file_blocks, split_blocks
from dragon_exp.data.reading.finding import find_files
from dragon_exp.data.reading.formats.documents import refuse_unused_keys
from dragon_exp.data.reading.formats.fields import Block
from dragon_exp.data.reading.formats.files import format_of, suffix_of
from dragon_exp.data.reading.formats.huggingface import local_folder
from dragon_exp.data.reading.formats.token_files import index_header, refuse_other_vocabulary
from dragon_exp.data.reading.report import Report, say, showing_progress
from dragon_exp.data.reading.sources import (
    LARGE,
    NOTES,
    cache_folder,
    content_hash,
    disk_cached,
    sha256,
    short_hash,
)
from dragon_exp.data.reading.splits import corpus_files, validation_files
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.files import read_json, sync, system_reason, write_json

# Besides the files and the tokenizer, the tokens depend on these keys.
_READING_KEYS = (
    *("format", "encoding", "delimiter", "quoted", "token_dtype", "separator"),
    *("text_field", "prompt_field", "completion_field", "input_field", "isolate_documents"),
)
_BATCH = 2**20  # bytes of the mask that are written at once
_SAMPLED = 256  # bytes of a large cached file that are read at every start
_FILES = ("tokens", "learned")
_STARTS = "starts"  # a third file, only with data.isolate_documents


@dataclass(frozen=True)
class Corpus:
    tokens: NDArray[Any]
    learned: NDArray[np.bool_] | None  # None when no token is masked
    digest: str  # of the tokens and the mask, so it does not depend on the files' format
    folder: Path
    was_cached: bool
    starts: NDArray[np.bool_] | None = None  # the first token of each document, if isolated

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, span: slice) -> "Corpus":
        learned, starts = (None if x is None else x[span] for x in (self.learned, self.starts))
        return replace(self, tokens=self.tokens[span], learned=learned, starts=starts)


class _Source(NamedTuple):
    title: str
    size: int | None  # in bytes, for progress
    contents: Callable[[Path], Any]  # identifies it, given the cache's folder
    blocks: Callable[[Report], Generator[Block, None, None]]  # read only if the cache lacks it


def open_corpora(config: TextConfig, tokenizer: Tokenizer) -> tuple[Corpus, Corpus | None, str]:
    """The training corpus; and the validation corpus and its name, if it is separate."""
    if config.dataset is None:
        files, val_files = corpus_files(config)
        refuse_unused_keys([*files, *(val_files or [])], config)
        corpus = open_corpus(files, config, tokenizer)
    else:
        val_files = validation_files(config)
        if split := config.dataset_val_split:  # first, since a wrong name must not cost hours
            held_out = open_split(split, config, tokenizer)
            return open_split(config.dataset_split, config, tokenizer), held_out, f"Split {split}"
        corpus = open_split(config.dataset_split, config, tokenizer)
    if val_files is None:
        return corpus, None, ""
    return corpus, open_corpus(val_files, config, tokenizer), str(val_files[0])


def open_corpus(files: Sequence[Path], config: TextConfig, tokenizer: Tokenizer) -> Corpus:
    is_old = config.reader_version == 1
    token_files = {f for f in files if not is_old and format_of(f, config.format) == "tokens"}
    for folder in sorted({file.parent for file in token_files}):
        refuse_other_vocabulary(folder, config, tokenizer)

    def kind(file: Path) -> Any:
        if is_old:
            return version1.kind_of(file)
        more = index_header(file).hex() if file in token_files else suffix_of(file) == ".tsv"
        return [format_of(file, config.format), more]

    def contents(cache: Path) -> Any:
        return [(kind(file), content_hash(file, cache)) for file in files]

    read = version1.file_blocks if is_old else file_blocks
    size = sum(file.stat().st_size for file in files)
    title = f"{size / 1e6:,.1f} MB in {len(files):,} file{'s' * (len(files) > 1)}"
    source = _Source(title, size, contents, partial(read, files, config, tokenizer))
    return _cached(source, config, tokenizer)


def open_split(split: str, config: TextConfig, tokenizer: Tokenizer) -> Corpus:
    """A split of data.dataset. One from the hub is cached by name, so it is fetched once."""
    read = version1.split_blocks if config.reader_version == 1 else split_blocks
    title = f"the {split} split of {config.dataset}"
    contents = partial(_split_contents, split, config)
    source = _Source(title, None, contents, partial(read, split, config, tokenizer))
    return _cached(source, config, tokenizer)


def has_split(split: str, config: TextConfig, tokenizer: Tokenizer) -> bool:
    """Whether the token cache holds this split of data.dataset."""
    cache = cache_folder(config)
    key = _key(_split_contents(split, config, cache), config, tokenizer)
    return _is_intact(cache / "tokens" / key, cache)


def _split_contents(split: str, config: TextConfig, cache: Path) -> Any:
    source: Any = [config.dataset, config.dataset_revision]
    if folder := local_folder(config):  # the files' names decide their splits
        files = find_files(str(folder), "data.dataset", config)
        ours = [cache.resolve() / name for name in ("tokens", NOTES)]
        files = [file for file in files if not any(map(file.is_relative_to, ours))]
        source = {str(f.relative_to(folder)): content_hash(f, cache) for f in files}
        if config.reader_version != 1:  # and some of them may be held out
            held_out = [content_hash(file, cache) for file in validation_files(config) or []]
            source = [source, held_out, config.splits_by_name, split == config.dataset_split]
    return [source, config.dataset_config, split, config.dataset_max_rows]


@contextmanager
def caching(cache: Path, folder: Path) -> Iterator[None]:
    """Make `folder` in the cache, and explain a failure to write there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot cache tokens in {cache}: {system_reason(error)}. Set data.cache_dir to a "
            "folder with room."
        ) from None


def _cached(source: _Source, config: TextConfig, tokenizer: Tokenizer) -> Corpus:
    cache = cache_folder(config)
    with caching(cache, cache / "tokens"):
        folder = cache / "tokens" / _key(source.contents(cache), config, tokenizer)
        was_cached = _is_intact(folder, cache)
        if not was_cached:
            with FileLock(folder.with_suffix(".lock")):  # other ranks and jobs wait for the first
                if not _is_intact(folder, cache):
                    if (folder / "meta.json").exists():
                        log.warning(f"Rebuilding the damaged token cache {folder}.")
                    log.info(f"Tokenizing {source.title}")
                    _build(folder, source, tokenizer, cache, config.isolate_documents)
    tokens, learned = _map(folder / "tokens", _dtype(tokenizer)), _map(folder / "learned", "bool")
    meta, was_cached = read_json(folder / "meta.json"), was_cached and not tokenizer.is_just_trained
    for note in meta.get("notes", ()):
        say(note)
    starts = _map(folder / _STARTS, "bool") if config.isolate_documents else None
    mask = learned if len(learned) else None
    return Corpus(tokens, mask, meta["digest"], folder, was_cached, starts)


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


def _files(folder: Path) -> list[Path]:
    return [*(folder / name for name in _FILES), *filter(Path.exists, [folder / _STARTS])]


def _digest(of_tokens: Any, folder: Path) -> str:
    for file in _files(folder)[1:]:
        of_tokens.update(sha256(file).encode())
    return str(of_tokens.hexdigest())


def _cached_digest(folder: Path, cache: Path, digest: Callable[[], str]) -> str:
    """Hash a large corpus again only if its size, times or a sample of its bytes changed."""
    files = _files(folder)
    if files[0].stat().st_size < LARGE:
        return digest()
    mapped = (_map(file, "u1") for file in files)
    sample = b"".join(each[:: len(each) // _SAMPLED + 1].tobytes() for each in mapped)
    return disk_cached(f"digest {sample.hex()}", files, cache, digest)


def _key(contents: Any, config: TextConfig, tokenizer: Tokenizer) -> str:
    if config.reader_version == 1:
        recipe = version1.recipe(config, tokenizer)
    else:
        keys = {key: getattr(config, key) for key in _READING_KEYS}
        keys["chat_template"] = [tokenizer.chat_template, config.chat_template is None]
        recipe = [READER_VERSION, keys, tokenizer.definition]
    return short_hash(json.dumps([recipe, contents]))


def _build(
    folder: Path, source: _Source, tokenizer: Tokenizer, cache: Path, isolates: bool
) -> None:
    """Write the tokens, then meta.json, whose presence says that they are complete."""
    dtype, report = _dtype(tokenizer), Report()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    digest, written, masked = hashlib.sha256(), 0, False
    try:
        with (
            (folder / "tokens").open("wb") as out,
            (folder / "learned").open("wb") as mask,
            (folder / _STARTS).open("wb") if isolates else nullcontext() as marks,
            showing_progress(report, source.size) as show,
            closing(source.blocks(report)) as blocks,
        ):
            for tokens, learned, starts in blocks:
                if marks:
                    is_start = np.zeros(len(tokens), bool)
                    is_start[list(starts)] = True
                    marks.write(is_start.tobytes())
                    # Nothing that a document's first token may see could predict it.
                    learned = ~is_start if learned is None else learned & ~is_start
                data = tokens.astype(dtype).tobytes()
                out.write(data)
                digest.update(data)
                if learned is not None and not masked:  # every earlier token is learned
                    masked = True
                    for start in range(0, written, _BATCH):
                        mask.write(b"\1" * min(_BATCH, written - start))
                if masked:
                    mask.write(b"\1" * len(tokens) if learned is None else learned.tobytes())
                written += len(tokens)
                show(written)
        sizes = {file.name: file.stat().st_size for file in _files(folder)}
        for name in sizes:
            sync(folder / name)
        whole = _cached_digest(folder, cache, lambda: _digest(digest, folder))
        meta = {"dtype": dtype, "bytes": sizes, "digest": whole, "notes": report.notes()}
        write_json(folder / "meta.json", meta)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
