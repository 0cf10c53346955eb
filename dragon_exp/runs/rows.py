"""JSON Lines records with a `step` in each row: the metrics and the samples."""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dragon_exp.runs.files import write_text

Row = dict[str, Any]


def is_number(value: Any) -> bool:
    """Whether the value is a finite int or float. A bool is not."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def iter_rows(path: Path, skipped: set[int] | None = None) -> Iterator[Row]:
    """The rows, one at a time.

    A line that a crash cut short, or that has no step, is left out. `skipped` gets its number.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict) and is_number(row.get("step")):
                yield row
            elif skipped is not None and line.strip():
                skipped.add(number)


def read_rows(path: Path) -> list[Row]:
    return list(iter_rows(path))


def append_row(path: Path, row: Mapping[str, Any]) -> Row:
    """Returns the row as written: JSON has no NaN, so that becomes null."""
    plain = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(plain) + "\n")
    return plain


def truncate_rows(path: Path, through: int) -> None:
    """Drop the rows after step `through`, which a resumed run is about to write again."""
    copy_rows(path, path, through)


def copy_rows(source: Path, target: Path, through: int) -> None:
    """Replace `target` with the rows of `source` up to step `through`, if there is such a file."""
    if source.exists():
        kept = (row for row in iter_rows(source) if row["step"] <= through)
        write_text(target, "".join(json.dumps(row) + "\n" for row in kept))
