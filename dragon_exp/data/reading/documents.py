"""Read files and data sets of any size as a stream of short pieces of text."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.huggingface import Record, parquet_rows, split_rows
from dragon_exp.errors import UsageError

PIECE = 2**16  # characters
MAX_LINE = 2**26  # characters in one JSON Lines record
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)


class Piece(NamedTuple):
    text: str
    learned: bool = True  # False for a prompt, which is masked from the loss


Document = Iterable[Piece]


def kind_of(file: Path) -> Literal["text", "records", "table", "tokens"]:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        return "records"
    if suffix == ".parquet":
        return "table"
    return "tokens" if suffix == ".bin" else "text"


@contextmanager
def opened(file: Path, encoding: str | None) -> Iterator[IO[Any]]:
    """The file as text with universal newlines, or as bytes if there is no encoding."""
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt" if encoding else "rb", encoding=encoding) as stream:
            yield stream
    except UnicodeError as error:
        raise UsageError(
            f"{file} is not {encoding} text ({getattr(error, 'reason', error)}). Set data.encoding "
            "to its encoding, such as cp1252 or utf-16, or leave it out with a glob such as "
            "'texts/**/*.txt'."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {file}: {getattr(error, 'strerror', 0) or error}.") from None


def read_pieces(files: Sequence[Path], config: TextConfig) -> Iterator[Piece]:
    """Every document, with the separator between each two. A text file is one document."""
    return _joined((document for file in files for document in _documents(file, config)), config)


def read_split(config: TextConfig, split: str) -> Iterator[Piece]:
    """Like `read_pieces`, for a split of data.dataset. Each row is a document."""
    return _joined(_rows(split_rows(config, split), f"{config.dataset}, {split}", config), config)


def _documents(file: Path, config: TextConfig) -> Iterable[Document]:
    if kind_of(file) == "table":
        return _rows(parquet_rows(file, config), str(file), config)
    if kind_of(file) == "records":
        return (_fields(row, where, config) for where, row in json_lines(file, config.encoding))
    return [_text(file, config)]


def _joined(documents: Iterable[Document], config: TextConfig) -> Iterator[Piece]:
    separator = Piece(config.separator.replace("\\n", "\n").replace("\\t", "\t"))
    started = False
    for document in documents:
        for index, piece in enumerate(_split_long(document)):
            if started and index == 0:
                yield separator
            started = True
            yield piece


def _split_long(pieces: Document) -> Iterator[Piece]:
    """Cut long pieces just before a word, where a tokenizer would split the text anyway."""
    rest = Piece("")
    for piece in pieces:
        if rest.text and rest.learned != piece.learned:
            yield rest
            rest = Piece("")
        text, start = rest.text + piece.text, 0
        while len(text) - start > PIECE:
            found = _LAST_WORD_START.match(text, start, start + PIECE)
            end = found.end() if found else start + PIECE
            yield Piece(text[start:end], piece.learned)
            start = end
        rest = Piece(text[start:], piece.learned)
    if rest.text:
        yield rest


def _text(file: Path, config: TextConfig) -> Iterator[Piece]:
    with opened(file, config.encoding) as stream:
        while text := stream.read(PIECE):
            _refuse_nul(text)
            yield Piece(text)


def _refuse_nul(text: str) -> None:
    if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8
        raise UnicodeError("it has NUL characters")


def json_lines(file: Path, encoding: str) -> Iterator[tuple[str, Record]]:
    """Each line's location, for error messages, and its parsed object."""
    with opened(file, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), start=1):
            _refuse_nul(line)
            if len(line) > MAX_LINE:
                raise UsageError(
                    f"{file}, line {number} is over {MAX_LINE:,} characters. Split the record."
                )
            if line.strip():
                where = f"{file}, line {number}"
                yield where, _record(line, where)


def _rows(records: Iterable[Record], source: str, config: TextConfig) -> Iterator[Document]:
    for number, record in enumerate(records, start=1):
        yield _fields(record, f"{source}, row {number}", config)


def _record(line: str, where: str) -> Record:
    if line.lstrip().startswith("["):
        raise UsageError(
            f"{where} starts an array. Put one object on each line, as `jq -c '.[]' FILE` does."
        )
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        record, where = None, f"{where} ({getattr(error, 'msg', 'nested too deeply')})"
    if not isinstance(record, dict):
        raise UsageError(f"{where} is not a JSON object. JSON Lines has one object on each line.")
    return record


def _fields(record: Record, where: str, config: TextConfig) -> list[Piece]:
    paired = config.prompt_field in record and config.completion_field in record
    # A prompt or completion field that the user named wins over the text field.
    prefers_pair = (config.prompt_field, config.completion_field) != ("prompt", "completion")
    if config.text_field in record and not (paired and prefers_pair):
        fields = [(config.text_field, True)]
    elif paired:
        fields = [(config.prompt_field, False), (config.completion_field, True)]
    else:
        raise UsageError(
            f"{where} has neither {config.text_field!r} nor both {config.prompt_field!r} and "
            f"{config.completion_field!r}; its fields are {list(record)[:12]}. Set "
            "data.text_field, or data.prompt_field and data.completion_field."
        )
    for name, _ in fields:
        if not isinstance(record[name], str) or re.search("[\ud800-\udfff]", record[name]):
            raise UsageError(f"{where}: {name!r} must be Unicode text, not {record[name]!r:.40}.")
    return [Piece(record[name], learned) for name, learned in fields]
