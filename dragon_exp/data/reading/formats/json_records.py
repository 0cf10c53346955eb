"""Stream the objects of a JSON file: one on each line, in an array, or one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dragon_exp.data.reading.formats.files import File, reading_alone, text_blocks
from dragon_exp.data.reading.report import Report
from dragon_exp.errors import UsageError

MAX_RECORD = 2**26  # characters
_BETWEEN = re.compile(r"[\s,\ufeff]*")  # files joined by `cat` keep their byte-order marks

Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]  # each with its location, for messages


class Number(float):
    """A JSON number that prints as it was written, so that `1.50` stays `1.50`."""

    __slots__ = ("written",)

    def __init__(self, written: str) -> None:
        self.written = written

    def __str__(self) -> str:
        return self.written


def json_records(
    file: File, encoding: str, report: Report, text_field: str | None = None
) -> Records:
    """Each record and its location. With `text_field`, an array's string is a record too."""
    stream = _Stream(file, text_blocks(file, encoding, report))
    is_array = stream.take("[")
    while stream.has_more():
        where = stream.where()
        if is_array and stream.take("]"):
            if stream.has_more():
                raise UsageError(
                    f"{stream.where()} follows the end of an array. Give one array of objects, or "
                    "one object on each line."
                )
            return
        value = stream.value()
        if is_array and text_field is not None and isinstance(value, str):
            value = {text_field: value}
        if not isinstance(value, dict):
            raise UsageError(
                f"{where} is not a JSON object. Give one object on each line, or an array of them."
            )
        yield where, value
    if is_array:
        raise UsageError(f"{file} ends inside its array, so it is cut short. Get the file again.")


def json_lines(file: File, encoding: str) -> Records:
    """`json_records` for a file that is read by itself, outside a corpus."""
    with reading_alone(encoding) as report:
        yield from json_records(file, encoding, report)


class _Stream:
    """JSON values from blocks of text. It holds about one block, or one record if that is more."""

    def __init__(self, file: File, blocks: Iterator[str]) -> None:
        self.name, self.blocks = str(file), blocks
        self.text, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(parse_float=Number, strict=False)

    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def has_more(self) -> bool:
        """Move to the next value."""
        while True:
            self._move(_BETWEEN.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text):
                return True
            if not self._read_more():
                return False

    def take(self, bracket: str) -> bool:
        found = self.has_more() and self.text[self.at] == bracket
        self.at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except (ValueError, RecursionError) as error:
                # Until more is read, a record that the block cuts looks like a broken one.
                is_over = len(self.text) - self.at > MAX_RECORD
                if is_over or not self._read_more():
                    raise self._refusal(error, is_over) from None
            else:
                self._move(end)
                return value

    def _refusal(self, error: Exception, is_over: bool) -> UsageError:
        reason = str(getattr(error, "msg", error)).removesuffix(" starting at")
        is_at_end = getattr(error, "pos", 0) > len(self.text) - 16
        if is_over and (is_at_end or reason.startswith("Unterminated")):
            return UsageError(
                f"{self.where()} is over {MAX_RECORD:,} characters. Split the record."
            )
        return UsageError(
            f"{self.where()} is not a JSON object ({reason:.80}). Correct or remove that record. "
            "To read the file as plain text, set data.format=text."
        )

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """At least double what is left, so that a long record is parsed only a few times."""
        parts, size = [self.text[self.at :]], 0
        for block in self.blocks:
            parts.append(block)
            size += len(block)
            if size >= len(parts[0]) or size + len(parts[0]) > MAX_RECORD:
                break
        self.text, self.at = "".join(parts), 0
        return size > 0
