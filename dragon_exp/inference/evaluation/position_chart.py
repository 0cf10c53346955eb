"""Loss against position, as a picture."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure


def draw(reports: Sequence[dict[str, Any]], kind: str) -> bytes:
    """A step chart of each report's `by_position`, in the file format `kind`."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # a matplotlibrc may ask for TeX, or for white on black
        matplotlib.rcParams["text.parse_math"] = False  # a run's name is text
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8, 4), dpi=120, layout="constrained")
        panel = figure.subplots()
        lines: list[Artist] = []
        for report in reports:
            rows = report["by_position"]
            edges = [0, *(row["stop"] for row in rows)]
            losses = [float("nan") if row["loss"] is None else row["loss"] for row in rows]
            lines.append(panel.stairs(losses, edges, baseline=None, linewidth=1.6))
        lines.append(panel.axvline(reports[0]["window"], color="grey", linestyle=":"))
        names = [*(report["name"] for report in reports), "training window"]
        figure.legend(lines, names, loc="outside upper center", ncols=3, frameon=False)
        panel.set(xlabel="position (tokens)", ylabel="loss (nats a token)", xlim=(0, edges[-1]))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="#e9ecef")
        panel.set_axisbelow(True)
        out = io.BytesIO()
        figure.savefig(out, format=kind)
    return out.getvalue()
