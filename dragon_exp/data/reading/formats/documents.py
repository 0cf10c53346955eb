"""Read files and data sets of any size as a stream of documents."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from dragon_exp.data.config import Format, TextConfig
from dragon_exp.data.reading.formats.csv_records import csv_records, has_fields
from dragon_exp.data.reading.formats.fields import Document, Piece, document_of, wanted_fields
from dragon_exp.data.reading.formats.files import (
    File,
    format_of,
    refuse_wrong_encoding,
    suffix_of,
    text_blocks,
)
from dragon_exp.data.reading.formats.huggingface import open_split, parquet_records
from dragon_exp.data.reading.formats.json_records import Record, Records, json_records
from dragon_exp.data.reading.report import Report
from dragon_exp.errors import UsageError

_FIELD_KEYS = ("text_field", "prompt_field", "completion_field", "input_field")
# The keys that apply to only some formats.
_FORMATS_OF: dict[str, tuple[Format, ...]] = {
    **dict.fromkeys(_FIELD_KEYS, ("json", "csv", "parquet")),
    **dict.fromkeys(("delimiter", "quoted"), ("csv",)),
    "token_dtype": ("tokens",),
}


def formats_of(files: Sequence[Path], config: TextConfig) -> list[Format]:
    """Each file's format. Among plain text, a table that lacks the fields is plain text too."""
    formats = [format_of(file, config.format) for file in files]
    has_text = any(
        kind == "text" and not file.name.lower().startswith(("readme", "license"))
        for file, kind in zip(files, formats, strict=True)
    )
    if has_text and not any(map(config.is_given, _FORMATS_OF)):
        for index, file in enumerate(files):
            if formats[index] == "csv" and not has_fields(file, config):
                formats[index] = "text"
    return formats


def refuse_unused_keys(files: Sequence[File], config: TextConfig) -> None:
    """Otherwise, records in a file with the wrong suffix would be trained on as raw lines."""
    present = {format_of(file, config.format) for file in files}
    for key, formats in _FORMATS_OF.items():
        if config.is_given(key) and not present & {*formats}:
            problem = "has no fields" if key in _FIELD_KEYS else f"is not read as {formats[0]}"
            raise UsageError(
                f"data.{key} is set, but {files[0]} {problem}. Remove the key, or set "
                f"data.format={' or '.join(formats)} if that is what the file holds."
            )


def file_documents(
    files: Sequence[Path], formats: Sequence[Format], config: TextConfig, report: Report
) -> Iterator[Document]:
    """A text file is one document, and so is each record."""
    for file, kind in zip(files, formats, strict=True):
        if kind == "text":
            if format_of(file, config.format) == "csv":
                report.count("Tables without the fields, read as plain text", str(file))
            yield map(Piece, text_blocks(file, config.encoding, report))
        else:
            yield from _documents(_records(file, kind, config, report), config, report)
    refuse_wrong_encoding(report, config.encoding)


def split_documents(
    split: str, config: TextConfig, report: Report, choose: Callable[[list[File]], list[File]]
) -> Iterator[Document]:
    """Like `file_documents`, for a split of data.dataset. `choose` may leave files out."""
    with open_split(config, split) as (files, rows):
        if files is None:
            _refuse_file_keys(config)
        else:
            files = choose(files)
            if config.val_path is None:  # or a key may be meant for those files
                refuse_unused_keys(files, config)
            if format_of(files[0]) == "parquet":
                _refuse_file_keys(config)
            rows = (
                row for file in files for row in _records(file, format_of(file), config, report)
            )
        if files and format_of(files[0]) == "text":
            yield from _first_lines(files, config, report)
        else:
            yield from _documents(islice(rows, config.dataset_max_rows), config, report)
    refuse_wrong_encoding(report, config.encoding)


def _refuse_file_keys(config: TextConfig) -> None:
    for key in ("encoding", "delimiter", "quoted", "token_dtype"):
        if config.is_given(key) and config.val_path is None:
            raise UsageError(
                f"data.{key} has no effect on data.dataset={config.dataset}. Remove it."
            )


def _first_lines(files: Sequence[File], config: TextConfig, report: Report) -> Iterator[Document]:
    """Text files, up to data.dataset_max_rows lines in all."""
    left = config.dataset_max_rows

    def pieces(file: File) -> Iterator[Piece]:
        nonlocal left
        for text in text_blocks(file, config.encoding, report):
            if left is not None and (left := left - text.count("\n")) <= 0:
                yield Piece(text.rsplit("\n", 1 - left)[0] + "\n")
                return
            yield Piece(text)

    for file in files:
        if left is None or left > 0:
            yield pieces(file)


def _records(file: File, kind: Format, config: TextConfig, report: Report) -> Records:
    if kind == "json":
        records = json_records(file, config.encoding, report, config.text_field)
        return _unwrapped(records, config) if suffix_of(file) == ".json" else records
    return (csv_records if kind == "csv" else parquet_records)(file, config, report)


def _unwrapped(records: Records, config: TextConfig) -> Records:
    """If the file is one object that holds all the records, those records."""
    first = [*islice(records, 2)]
    if len(first) == 1 and (rows := _rows_in(first[0][1], config)):
        yield from ((f"{first[0][0]}, row {n}", row) for n, row in enumerate(rows, start=1))
    else:
        yield from chain(first, records)


def _rows_in(whole: Record, config: TextConfig) -> list[Record]:
    """The rows of `{"data": [ROW, ...]}`, or of a table by columns, as pandas writes it."""
    if not wanted_fields(whole, config):
        lists = [rows for rows in whole.values() if isinstance(rows, list) and rows]
        tables = [rows for rows in lists if all(isinstance(row, dict) for row in rows)]
        return tables[0] if len(tables) == 1 and wanted_fields(tables[0][0], config) else []
    columns = [[*c.values()] if isinstance(c, dict) else c for c in whole.values()]
    if not all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
        return []
    rows = [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
    has_text = any(
        isinstance(row[name], str) for row in rows for name in wanted_fields(row, config)
    )
    return rows if has_text else []


def _documents(records: Records, config: TextConfig, report: Report) -> Iterator[Document]:
    return (document_of(record, where, config, report) for where, record in records)
