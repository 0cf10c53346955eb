"""Read files and data sets of any size as a stream of documents."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from dragon_exp.data.config import Format, TextConfig
from dragon_exp.data.reading.csv_records import csv_records, has_fields
from dragon_exp.data.reading.fields import Document, Piece, document_of
from dragon_exp.data.reading.files import File, format_of, refuse_wrong_encoding, text_blocks
from dragon_exp.data.reading.huggingface import open_split, parquet_records
from dragon_exp.data.reading.json_records import Record, json_records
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


def file_documents(files: Sequence[Path], config: TextConfig, report: Report) -> Iterator[Document]:
    """A text file is one document, and so is each record."""
    for file, kind in zip(files, formats_of(files, config), strict=True):
        if kind == "text":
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


def _records(
    file: File, kind: Format, config: TextConfig, report: Report
) -> Iterator[tuple[str, Record]]:
    if kind == "json":
        return json_records(file, config.encoding, report, config.text_field)
    return (csv_records if kind == "csv" else parquet_records)(file, config, report)


def _documents(
    records: Iterable[tuple[str, Record]], config: TextConfig, report: Report
) -> Iterator[Document]:
    return (document_of(record, where, config, report) for where, record in records)
