"""The charts of `inspect`'s page, as SVG. No text of the user's reaches matplotlib."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

Report = Mapping[str, Any]

_COLOURS = {"trained": "#0072b2", "untrained": "#8b949e", "x": "#0072b2", "g": "#e69f00"}
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "dragon_exp", "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": "#9aa3ad"}
_STYLE |= {"legend.frameon": False, "axes.titlesize": 9}


def chart(draw: Callable[..., None], report: Report) -> str:
    """`draw` gets the report and three panels."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        figure, svg = Figure(figsize=(12, 2.9), layout="constrained"), io.StringIO()
        draw(report, *figure.subplots(1, 3))
        figure.savefig(
            svg,
            format="svg",
            metadata={"Date": None, "Creator": None, "Type": None, "Format": None},
        )
    return "<svg" + svg.getvalue().partition("<svg")[2]


def sparsity(report: Report, by_layer: Any, *by_probability: Any) -> None:
    layers, bands = report["layers"], report["by_probability"]
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.8, len(layers)))
    for kind, offset, panel in zip("xg", (-0.2, 0.2), by_probability, strict=True):
        shares = [layer[kind] for layer in layers]
        by_layer.bar(np.arange(len(layers)) + offset, shares, 0.4, color=_COLOURS[kind], label=kind)
        for index, shade in enumerate(shades):
            shares = [band[kind][index] for band in bands]
            panel.plot(shares, "o-", color=shade, markersize=3, label=f"layer {index}")
        panel.set_xticks(range(len(bands)), [f"{x['low']:.0%}–\n{x['high']:.0%}" for x in bands])
        panel.set(xlabel="probability that the model gave the token", ylabel=f"active in {kind}")
    by_layer.set(xlabel="layer", ylabel="active neurons")
    by_layer.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for panel in (by_layer, *by_probability):
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    for panel in (by_layer, by_probability[-1]):
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(layers) // 13)


def graphs(report: Report, by_degree: Any, *pictures: Any) -> None:
    for (name, graph), panel in zip(report["graph"].items(), pictures, strict=True):
        degrees, counts = np.array(graph["degrees"]).T
        at_least = counts[::-1].cumsum()[::-1] / graph["neurons"]
        linked = degrees > 0
        by_degree.plot(degrees[linked], at_least[linked], ".-", color=_COLOURS[name], label=name)
        cells = np.array(graph["picture"])
        most = np.percentile(cells[cells > 0], 95) if cells.any() else 1
        panel.imshow(cells, cmap="Blues", vmin=0, vmax=most, interpolation="none")
        panel.set(xticks=[], yticks=[], xlabel="to neuron, by community", ylabel="from neuron")
        panel.set_title(f"{name}: modularity {graph['modularity']:.2f}")
        panel.spines[:].set_visible(True)
    by_degree.set(xscale="log", yscale="log", xlabel="degree", ylabel="neurons with at least that")
    by_degree.legend()
