"""Stream the rows of a CSV or TSV file. Every cell stays text, as it was written."""

import csv
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from dragon_exp.data.config import TextConfig, unescape
from dragon_exp.data.reading.formats.fields import missing_fields, wanted_fields
from dragon_exp.data.reading.formats.files import File, suffix_of, text_blocks
from dragon_exp.data.reading.formats.json_records import MAX_RECORD, Records
from dragon_exp.data.reading.report import Report
from dragon_exp.errors import UsageError

_DELIMITERS = ",\t;|"


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_spaced: bool  # a space follows each delimiter, so in the rows that space is not text


def csv_records(file: File, config: TextConfig, report: Report) -> Records:
    """Each row and its location. The first row names the columns."""
    lines = _lines(file, config, report)
    if not (header := _header(file, lines, config)):
        return
    number, names = header.line, header.names
    if not (wanted := wanted_fields(names, config)):
        problem = missing_fields(names, f"{file}, line {number}", config)
        raise UsageError(
            f"{problem} The first row must name the columns, and data.delimiter is what separates "
            "them. To read the file as plain text, set data.format=text."
        )
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise UsageError(f"{file}, line {number} names the column {twice[0]!r} twice. Rename one.")
    for first, written, cells in _rows(file, lines, header, config):
        where = f"{file}, line {first}"
        if len(names) == 1 and len(cells) > 1:  # with one column, a comma separates nothing
            cells = [written]
        if any(cells[len(names) :]):
            raise UsageError(
                f"{where} has {len(cells)} cells, and the header {len(names)}. Put double quotes "
                f"around a cell that holds {header.delimiter!r}."
            )
        if any(cell.strip() for cell in cells):
            yield where, {n: cell or None for n, cell in zip_longest(names, cells[: len(names)])}


def has_fields(file: File, config: TextConfig) -> bool:
    """Whether the header names the columns that `config` reads."""
    header = _header(file, _lines(file, config, Report()), config)
    return bool(header and wanted_fields(header.names, config))


def _header(file: File, lines: Iterator[str], config: TextConfig) -> _Header | None:
    """The first line that is not blank. None for an empty file."""
    csv.field_size_limit(MAX_RECORD)
    delimiters = "\t" * (suffix_of(file) == ".tsv") + _DELIMITERS
    for number, line in enumerate(lines, start=1):
        if hint := re.fullmatch(r"\ufeff?sep=(.)\n", line):  # a line for Excel
            delimiters = hint[1]
        elif line.strip(f"\ufeff\n {_DELIMITERS}"):
            given = unescape(config.delimiter or "")
            headers = [_parsed(line, number, each, config) for each in given or delimiters]
            # The delimiter is the one that makes columns of the fields to read.
            return max(headers, key=lambda h: (bool(wanted_fields(h.names, config)), len(h.names)))
    return None


def _parsed(line: str, number: int, delimiter: str, config: TextConfig) -> _Header:
    [cells] = csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True)
    names = [cell.strip() for cell in cells]
    lower = [name.lower() for name in names]
    if not wanted_fields(names, config) and wanted_fields(lower, config):
        names = lower
    is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
    return _Header(number, names, delimiter, is_spaced)


def _rows(
    file: File, lines: Iterator[str], header: _Header, config: TextConfig
) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's first line number, its text and its cells."""
    written: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if config.quoted else csv.QUOTE_NONE
    dialect: Any = {"delimiter": header.delimiter, "skipinitialspace": header.is_spaced}
    number = header.line + 1
    try:
        for cells in csv.reader(recorded(), quoting=quoting, strict=True, **dialect):
            yield number, "".join(written).removesuffix("\n"), cells
            number += len(written)
            written.clear()
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {number} has a double quote that does not close its cell ({error}). "
            "Write a quote inside a cell twice, or set data.quoted=false if quotes are plain text."
        ) from None


def _lines(file: File, config: TextConfig, report: Report) -> Iterator[str]:
    parts: list[str] = []  # of a line that spans blocks
    for block in text_blocks(file, config.encoding, report):
        *ended, rest = block.split("\n")
        for line in ended:
            yield "".join([*parts, line, "\n"])
            parts = []
        parts.append(rest)
        if sum(map(len, parts)) > MAX_RECORD:
            raise UsageError(f"{file} has a line of over {MAX_RECORD:,} characters. Split the row.")
    if last := "".join(parts):
        yield last
