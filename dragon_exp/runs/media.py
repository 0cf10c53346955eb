"""The histograms, pictures, videos and tables that can be logged to W&B or TensorBoard."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Histogram(NamedTuple):
    counts: Sequence[float]
    edges: Sequence[float]  # one more than the counts


class Picture(NamedTuple):
    path: Path


class Video(NamedTuple):
    path: Path


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str | float]]


Media = Histogram | Picture | Video | Table
