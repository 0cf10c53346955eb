"""JSON Lines records with a `step` in each row: the metrics and the samples."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dragon_exp.runs.files import write_text

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """The complete rows. A last line that a crash cut short is left out."""
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def append_row(path: Path, row: Mapping[str, Any]) -> Row:
    """Returns the row as written: JSON has no NaN, so that becomes null."""
    plain = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(plain) + "\n")
    return plain


def keep_rows(path: Path, through: int) -> None:
    """Drop the rows after step `through`, which a resumed run is about to write again."""
    if path.exists():
        kept = [row for row in read_rows(path) if row["step"] <= through]
        write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
