"""data.reader_version=1: how version 0.1 read files. Runs that began with it continue with it.

Its faults are kept on purpose, since a run must find the same tokens again. It took no split from
a file's name, read CSV as plain text, read every token as uint16, and tokenized each prompt,
completion and piece of a long text by itself.
"""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dragon_exp.config.paths import user_path
from dragon_exp.data.config import FilesConfig, TextConfig, unescape
from dragon_exp.data.reading.encoding import Chunk, encode_chunks
from dragon_exp.data.reading.finding import find_files
from dragon_exp.data.reading.formats.fields import Block, Piece, missing_fields
from dragon_exp.data.reading.formats.files import format_of, opened, text_blocks
from dragon_exp.data.reading.formats.huggingface import open_split, parquet_records
from dragon_exp.data.reading.formats.json_records import Record, json_records
from dragon_exp.data.reading.formats.token_files import refuse_foreign_tokens
from dragon_exp.data.reading.report import Report
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError

_PIECE = 2**16  # characters
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LLM_C_MAGIC = (20240520).to_bytes(4, "little")


def split_files(
    config: FilesConfig, held_out: list[Path] | None
) -> tuple[list[Path], list[Path] | None]:
    assert config.path is not None
    folder = user_path(config.path, "data.path")
    if (folder / "train.bin").is_file():
        has_own = (folder / "val.bin").is_file() and not config.is_given("val_fraction")
        return [folder / "train.bin"], held_out or ([folder / "val.bin"] if has_own else None)
    files = find_files(config.path, "data.path", config)
    excluded = {file.resolve() for file in held_out or []}
    return [file for file in files if file.resolve() not in excluded] or files, held_out


def kind_of(file: Path) -> str:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    records = dict.fromkeys((".jsonl", ".ndjson", ".json"), "records")
    return (records | {".parquet": "table", ".bin": "tokens"}).get(suffix, "text")


def recipe(config: TextConfig, tokenizer: Tokenizer) -> list[Any]:
    """The cache's key, as it was: tokens made with BPE dropout cannot be made again."""
    fields = [config.text_field, config.prompt_field, config.completion_field]
    return [1, config.encoding, config.separator, fields, tokenizer.definition]


def file_blocks(
    files: Sequence[Path], config: TextConfig, tokenizer: Tokenizer, report: Report
) -> Generator[Block, None, None]:
    if all(kind_of(file) == "tokens" for file in files):
        yield from (block for file in files for block in _uint16(file, config, tokenizer, report))
    else:
        documents = (document for file in files for document in _documents(file, config, report))
        yield from encode_chunks(_chunks(documents, config), tokenizer)


def split_blocks(
    split: str, config: TextConfig, tokenizer: Tokenizer, report: Report
) -> Generator[Block, None, None]:
    with open_split(config, split) as (files, rows):
        if files and format_of(files[0]) == "parquet":
            rows = (row for file in files for row in parquet_records(file, config, report))
        documents = (_fields(*row, config) for row in islice(rows, config.dataset_max_rows))
        yield from encode_chunks(_chunks(documents, config), tokenizer)


def _uint16(
    file: Path, config: TextConfig, tokenizer: Tokenizer, report: Report
) -> Iterator[Block]:
    with opened(file, report) as (stream, advance):
        stream.seek(1024 if stream.read(4) == _LLM_C_MAGIC else 0)
        while data := stream.read(2**24):
            advance()
            tokens = np.frombuffer(data, "<u2", count=len(data) // 2)
            refuse_foreign_tokens(tokens, str(file), config, tokenizer)
            yield Block(tokens)


def _documents(file: Path, config: TextConfig, report: Report) -> Iterable[Iterable[Piece]]:
    if kind_of(file) == "table":
        return (_fields(*row, config) for row in parquet_records(file, config, report))
    if kind_of(file) == "records":
        return (_fields(*row, config) for row in json_records(file, config.encoding, report))
    return [map(Piece, text_blocks(file, config.encoding, report))]


def _fields(where: str, record: Record, config: TextConfig) -> list[Piece]:
    pair = (config.prompt_field, config.completion_field)
    is_paired = all(name in record for name in pair)
    if config.text_field in record and not (is_paired and pair != ("prompt", "completion")):
        fields = [(config.text_field, True)]
    elif is_paired:
        fields = [(pair[0], False), (pair[1], True)]
    else:
        raise UsageError(missing_fields(list(record), where, config))
    for name, _ in fields:
        if not isinstance(record[name], str):
            raise UsageError(f"{where}: with data.reader_version=1, {name!r} must be text.")
    return [Piece(record[name], learned) for name, learned in fields]


def _chunks(documents: Iterable[Iterable[Piece]], config: TextConfig) -> Iterator[Chunk]:
    started = False
    for document in documents:
        for index, (text, learned) in enumerate(_split_long(document)):
            if started and index == 0:
                yield Chunk(unescape(config.separator))
            started = True
            yield Chunk(text, () if learned else [(0, len(text))])


def _split_long(pieces: Iterable[Piece]) -> Iterator[Piece]:
    rest = Piece("")
    for piece in pieces:
        if rest.text and rest.learned != piece.learned:
            yield rest
            rest = Piece("")
        text, start = rest.text + piece.text, 0
        while len(text) - start > _PIECE:
            found = _LAST_WORD_START.match(text, start, start + _PIECE)
            end = found.end() if found else start + _PIECE
            yield Piece(text[start:end], piece.learned)
            start = end
        rest = Piece(text[start:], piece.learned)
    if rest.text:
        yield rest
