"""A callback that draws the loss curve, as curve.png in the run's folder and on the terminal."""

import sys
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from dragon_exp.runs.console import log
from dragon_exp.runs.files import replacing
from dragon_exp.runs.rows import Row, is_number, read_rows
from dragon_exp.training.callbacks.base import Order, StepCallback
from dragon_exp.training.callbacks.config import CurveConfig

_COLUMNS, _LINES = 60, 8
_BLOCKS, _ASCII = " ▁▂▃▄▅▆▇█", " ...::###"  # a cell that is 0 to 8 eighths full


def _points(rows: Sequence[Row], metric: str) -> tuple[list[int], list[float]]:
    found = [row for row in rows if is_number(row.get(metric))]
    return [row["step"] for row in found], [row[metric] for row in found]


def text_chart(steps: Sequence[int], losses: Sequence[float], blocks: str = _BLOCKS) -> str:
    """A column for each stretch of steps, as high as its mean loss."""
    means = np.array([part.mean() for part in np.array_split(losses, min(_COLUMNS, len(losses)))])
    low, high = means.min(), means.max()
    eighths = 1 + np.round((means - low) / (high - low or 1) * (8 * _LINES - 1)).astype(int)
    labels = {_LINES - 1: f"{high:.3g}", 0: f"{low:.3g}"}
    lines = [
        f"{labels.get(line, ''):>8} |" + "".join(blocks[x] for x in (eighths - 8 * line).clip(0, 8))
        for line in reversed(range(_LINES))
    ]
    title = f"Training loss, from step {steps[0]} to {steps[-1]}:"
    return "\n".join([title, *(line.rstrip() for line in lines)])


def _figure(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(7, 3.5), dpi=120, layout="constrained")
    panel = figure.subplots()
    panel.plot(*_points(rows, "train/loss"), linewidth=1, alpha=0.6, label="training")
    panel.plot(*_points(rows, "val/loss"), marker="o", markersize=4, label="validation")
    panel.set(xlabel="step", ylabel="loss")
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(color="#e9ecef")
    panel.legend(frameon=False)
    return figure


class Curve(StepCallback):
    order = Order.SHOW
    rank_zero_only = True

    def __init__(self, name: str, config: CurveConfig) -> None:
        self.config = config

    def on_step_end(self) -> None:
        if not self.is_due(self.config.every):
            return
        self.module.clock.pause()
        folder = self.module.folder
        rows, file = read_rows(folder.metrics_file), folder.path / "curve.png"
        with matplotlib.rc_context(), replacing(file) as temporary:
            matplotlib.rcdefaults()  # a matplotlibrc may ask for TeX, or for white on black
            _figure(rows).savefig(temporary, format="png")
        steps, losses = _points(rows, "train/loss")
        if self.module.stop and losses:
            blocks = _BLOCKS if (sys.stdout.encoding or "").lower() == "utf-8" else _ASCII
            log.info(f"\n{text_chart(steps, losses, blocks)}\nAs a picture: {file}")
