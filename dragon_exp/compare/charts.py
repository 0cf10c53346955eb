"""Loss curves as SVG. User text never reaches matplotlib, which would read `$x$` as maths."""

import io
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from dragon_exp.runs.rows import Row, is_number

Curve = NDArray[np.float64]  # [points, 4]: the three AXES (NaN if not logged), then the metric

AXES = {"step": "steps", "train/tokens": "tokens", "perf/train_seconds": "seconds of training"}
_POINTS = 200  # a longer curve is averaged down to this many
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dragon_exp",  # the same runs give the same page
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.labelcolor": "#4b5563",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "axes.grid": True,
    "grid.color": "#e9ecef",
}


class Series(NamedTuple):
    curves: Mapping[str, Curve]  # by metric
    label: str  # the prefix of its lines' SVG ids, which the page's CSS selects
    colour: str
    finished: bool


def draw(series: Sequence[Series], metric: str) -> str | None:
    """`metric` against steps, tokens and time, side by side. None if no run has logged it."""
    curves = [(each, curve) for each in series if len(curve := each.curves[metric])]
    if not curves:
        return None
    shown = [i for i in range(len(AXES)) if any(np.isfinite(c[:, i]).any() for _, c in curves)]
    low, high = _limits([curve for _, curve in curves])
    with matplotlib.rc_context():
        use_style()
        figure = Figure(figsize=(12, 3))
        figure.subplots_adjust(left=0.045, right=0.99, bottom=0.15, top=0.97, wspace=0.06)
        panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for index, panel in zip(shown, panels, strict=True):
            # Draw the best run last, so that it is on top.
            for number, (each, curve) in enumerate(reversed(curves)):
                line = Line2D(curve[:, index], curve[:, -1], color=each.colour, linewidth=1.3)
                line.set_gid(f"{each.label}-{metric.replace('/', '-')}-{index}-{number}")
                line.set_linestyle("-" if each.finished else "--")
                if len(curve) <= 12:
                    line.set(marker="o", markersize=2.5)
                panel.add_artist(line)
            x_max = np.nanmax(np.concatenate([curve[:, index] for _, curve in curves]))
            panel.set_xlim(0, 1.02 * x_max or 1)
            panel.set_xlabel(list(AXES.values())[index])
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=x_max > 5, steps=[1, 2, 5, 10]))
            if x_max >= 1e4:
                panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        if low > 0 and high > 30 * low:
            panels[0].set(yscale="log", ylim=(low / 1.3, high * 1.3))
        else:
            margin = 0.05 * (high - low) or 0.5
            panels[0].set_ylim(low - margin, high + margin)
        return as_svg(figure)


def use_style() -> None:
    """Call it inside `matplotlib.rc_context()`."""
    matplotlib.rcdefaults()  # a matplotlibrc may ask for TeX, or for white on black
    matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]


def as_svg(figure: Figure) -> str:
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return out.getvalue()[out.getvalue().index("<svg") :]


def read_curves(
    rows: Iterable[Row], metrics: Collection[str], start: float = 0
) -> dict[str, Curve]:
    """One run's curves, each from its last point up to the step `start`. Rows are read once."""
    points = {metric: array("d") for metric in metrics}
    for row in rows:
        axes = [row[key] if is_number(row.get(key)) else np.nan for key in AXES]
        for metric in metrics:
            if is_number(row.get(metric)):
                if row["step"] <= start:
                    del points[metric][:]
                points[metric].extend([*axes, row[metric]])
    return {k: _averaged(np.array(v).reshape(-1, len(AXES) + 1)) for k, v in points.items()}


def _averaged(curve: Curve) -> Curve:
    if len(curve) <= _POINTS:
        return curve
    edges = np.linspace(0, len(curve), _POINTS + 1).astype(int)
    return np.add.reduceat(curve, edges[:-1]) / np.diff(edges)[:, None]


def _limits(curves: Sequence[Curve]) -> tuple[float, float]:
    """The y range, without the first steep drop or a divergence, which would flatten the rest."""
    longest = max(curve[-1, 0] for curve in curves)
    values = np.concatenate([curve[:, -1] for curve in curves])
    later = np.concatenate([curve[curve[:, 0] >= 0.1 * longest, -1] for curve in curves])
    starts = [curve[0, -1] for curve in curves]
    start = min(max(starts), 4 * abs(min(starts)))  # a run may diverge before its first row
    low, high = values.min(), max(later.max(), *(curve[:, -1].min() for curve in curves))
    if all(len(curve) <= 3 for curve in curves) or high == low:
        high = values.max()
    # Curves that only rise have nothing to flatten.
    return float(low), float(min(high, start) if start > low else high)
