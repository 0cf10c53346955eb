"""Scaling laws as SVG. The page's table names the families, so no user text is drawn."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from dragon_exp.compare.charts import as_svg, use_style
from dragon_exp.compare.comparison import Entry
from dragon_exp.compare.tables import SIZES


def draw_laws(laws: Sequence[Entry], colours: Sequence[str]) -> str:
    """A panel for each measure of size. A band spans the exponent's 95% interval."""
    axes = [axis for axis in SIZES if any(x["against"] == axis and x["points"] for x in laws)]
    losses = [loss for law in laws for _, loss in law["points"]]
    with matplotlib.rc_context():
        use_style()
        figure = Figure(figsize=(12, 3.4))
        figure.subplots_adjust(left=0.06, right=0.99, bottom=0.15, top=0.97, wspace=0.06)
        row = figure.subplots(1, len(axes), sharey=True, squeeze=False)[0]
        panels = dict(zip(axes, row, strict=True))
        for index, (law, colour) in enumerate(zip(laws, colours, strict=True)):
            if not law["points"]:
                continue
            panel, points = panels[law["against"]], np.array(law["points"], dtype=float)
            panel.plot(*points.T, "o", color=colour, markersize=4, gid=f"curve-law-{index}-points")
            if law["problem"]:
                continue
            size, loss = np.exp(np.log(points).mean(0))  # the line turns about this point
            x = np.array([points[0, 0], size, points[-1, 0]])
            line, *ends = (
                loss * (x / size) ** each for each in (law["exponent"], *law["exponent_interval"])
            )
            panel.plot(x, line, color=colour, linewidth=1.3, gid=f"curve-law-{index}-line")
            panel.fill_between(x, *ends, color=colour, alpha=0.15, linewidth=0)
        for axis, panel in panels.items():
            panel.set(xscale="log", yscale="log", xlabel=SIZES[axis])
        row[0].set(ylim=(min(losses) / 1.03, max(losses) * 1.03), ylabel="final loss")
        row[0].yaxis.set_major_formatter(FormatStrFormatter("%.3g"))
        row[0].yaxis.set_minor_formatter(FormatStrFormatter("%.3g"))
        return as_svg(figure)
