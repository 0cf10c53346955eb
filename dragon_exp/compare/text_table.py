"""Columns of cells as aligned text."""

import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from dragon_exp.errors import listed
from dragon_exp.runs.console import printable


class Column(NamedTuple):
    heading: str
    cells: list[str]
    is_numeric: bool = False
    rank: int = 0  # where room is short, lower ranks get it first. Rank 0 is always shown

    @property
    def width(self) -> int:
        return max(cell_len(one_line(text)) for text in (self.heading, *self.cells))


def one_line(text: str) -> str:
    return printable(re.sub(r"[\t\n]", lambda found: repr(found[0])[1:-1], text))


def as_text(columns: Sequence[Column]) -> str:
    """No cell is cut or wrapped, so a name can be copied and a line found with grep."""
    padded = []
    for heading, cells, is_numeric, _ in columns:
        texts = [one_line(text) for text in (heading, *cells)]
        width = max(map(cell_len, texts))
        gaps = ((text, " " * (width - cell_len(text))) for text in texts)
        padded.append([gap + text if is_numeric else text + gap for text, gap in gaps])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def rows_as_text(rows: Sequence[Mapping[str, object]], left: Collection[str] = ()) -> str:
    """Each row has its cells by their headings. Columns that are not in `left` align right."""
    return as_text([Column(k, [str(row[k]) for row in rows], k not in left) for k in rows[0]])


def width_of(columns: Sequence[Column]) -> int:
    return sum(column.width + 2 for column in columns) - 2


def fitted_text(columns: Sequence[Column], width: int) -> str:
    """`as_text` with the columns that fit in `width`, and a note on the others.

    If even those of rank 0 do not fit, each cell of the first column gets a line of its own.
    """
    names = None
    if width_of([column for column in columns if not column.rank]) > width:
        names, blank = columns[0], Column("", [""] * len(columns[0].cells))
        columns = [blank, *columns[1:]]
    kept: set[int] = set()
    for index in sorted(range(len(columns)), key=lambda index: columns[index].rank):
        if not columns[index].rank or width_of([columns[i] for i in (*kept, index)]) <= width:
            kept.add(index)
    lines = as_text([columns[index] for index in sorted(kept)]).split("\n")
    if names:
        pairs = zip(map(one_line, names.cells), lines[1:], strict=True)
        lines[1:] = [line for pair in pairs for line in pair]
    if left := [one_line(each.heading) for i, each in enumerate(columns) if i not in kept]:
        lines += textwrap.wrap(f"--wide adds {listed(left, 8)}.", max(width, 20))
    return "\n".join(lines)
