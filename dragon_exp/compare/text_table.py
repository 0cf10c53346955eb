"""Columns of cells as aligned text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len

from dragon_exp.runs.console import printable


class Column(NamedTuple):
    heading: str
    cells: list[str]
    is_numeric: bool = False


def one_line(text: str) -> str:
    return printable(re.sub(r"[\t\n]", lambda found: repr(found[0])[1:-1], text))


def as_text(columns: Sequence[Column]) -> str:
    """No cell is cut or wrapped, so a name can be copied and a line found with grep."""
    padded = []
    for heading, cells, is_numeric in columns:
        texts = [one_line(text) for text in (heading, *cells)]
        width = max(map(cell_len, texts))
        gaps = ((text, " " * (width - cell_len(text))) for text in texts)
        padded.append([gap + text if is_numeric else text + gap for text, gap in gaps])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
