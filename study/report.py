"""Print the study's tables as Markdown, and draw its two pictures, from the files in results/.

python -m study.report FOLDER
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from dragon_exp.compare.scaling import FEWEST_SIZES, power_law
from study.families import FAMILIES, FOLDER, SIZES, read

COSTS = {"parameters": "Parameters", "flops": "FLOPs", "seconds": "Seconds"}
Cell = tuple[str, str, str]  # its family, its column's heading and its text


class Point(NamedTuple):
    """One model on one corpus, over its seeds."""

    parameters: int
    flops: float
    seconds: float
    losses: list[float]
    first: dict[str, Any]  # the record of seed 0, which has more measures

    @property
    def loss(self) -> float:
        return statistics.mean(self.losses)


Curves = dict[tuple[str, str], list[Point]]  # by corpus and family, from small to large


def _size(record: dict[str, Any]) -> str:
    return record["preset"].split("_")[1]


def _family(record: dict[str, Any]) -> str:
    return record["preset"].split("_")[0]


def _label(record: dict[str, Any]) -> str:
    return f"{SIZES[_size(record)] / 1e6:.2g}M"


def _records(file: Path) -> list[dict[str, Any]]:
    """In the order of the tables' columns, whatever order the runs ended in."""
    fields = ("corpus", "seed", "pairs", "distance")
    return sorted(read(file), key=lambda x: (SIZES[_size(x)], *(x.get(key) for key in fields)))


def read_curves(results: Path) -> Curves:
    rates = {each["preset"]: each["tokens_per_second"] for each in read(results / "speed.jsonl")}
    groups = defaultdict(list)
    for record in _records(results / "final.jsonl"):
        groups[record["corpus"], record["preset"]].append(record)
    if not groups or {preset for _, preset in groups} - rates.keys():
        raise SystemExit(
            f"{results} needs final.jsonl, and a line in speed.jsonl for each of its models. "
            "Run those sweeps, and then python -m study.measure."
        )
    curves = defaultdict(list)
    for (corpus, preset), records in groups.items():
        first, losses = records[0], [record["loss"] for record in records]
        costs = first["parameters"], first["flops"], first["tokens"] / rates[preset]
        curves[corpus, _family(first)].append(Point(*costs, losses, first))
    order = [(corpus, family) for corpus in ("prose", "code") for family in FAMILIES]
    return {key: curves[key] for key in order if key in curves}


def worth_their_cost(points: Sequence[Point], cost: str) -> list[Point]:
    """Cheapest first, without a model that a cheaper one beats. A small model can be slow."""
    kept: list[Point] = []
    for point in sorted(points, key=attrgetter(cost)):
        if not kept or point.loss < kept[-1].loss:
            kept.append(point)
    return kept


def loss_at(points: Sequence[Point], cost: str, budget: float) -> float | None:
    """Between two measured sizes, on a line in log-log. Nothing is extrapolated."""
    x, y = np.log([(getattr(each, cost), each.loss) for each in worth_their_cost(points, cost)]).T
    if x[0] <= np.log(budget) <= x[-1]:
        return float(np.exp(np.interp(np.log(budget), x, y)))
    return None


def table(cells: Iterator[Cell]) -> str:
    """A row for each family. The columns are in the order in which they first come."""
    texts = {(family, column): text for family, column, text in cells}
    columns = list(dict.fromkeys(column for _, column in texts))
    lines = [["Family", *columns], ["---"] * (len(columns) + 1)]
    for family, name in FAMILIES.items():
        if any(row := [texts.get((family, column), "") for column in columns]):
            lines.append([name, *row])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _by_size(curves: Curves, text: Callable[[Point], str]) -> Iterator[Cell]:
    for (corpus, family), points in curves.items():
        yield from ((family, f"{corpus.title()}, {_label(x.first)}", text(x)) for x in points)


def _loss(point: Point) -> str:
    spread = f" ± {statistics.stdev(point.losses):.3f}" if len(point.losses) > 1 else ""
    return f"{point.loss:.3f}{spread}"


def _active(point: Point) -> str:
    shares = point.first.get("sparsity")
    return f"{shares['x']:.0%}, {shares['g']:.1%}" if shares else ""


def _far(point: Point) -> str:
    windows = point.first.get("by_position")
    return f"{windows[0]:.2f}, {windows[-1]:.2f}" if windows else ""


def _costs(curves: Curves) -> Iterator[Cell]:
    for (_, family), points in curves.items():
        for point in points:
            pflop = point.flops / 1e15
            decimals = 1 if pflop < 10 else 0
            yield family, _label(point.first), f"{pflop:.{decimals}f}, {point.seconds:,.0f} s"


def _at_equal(curves: Curves) -> Iterator[Cell]:
    """The budget is the least that any family's largest model took."""
    for cost, unit, scale in (("flops", "PFLOP", 1e15), ("seconds", "s", 1)):
        budget = min(getattr(points[-1], cost) for points in curves.values())
        for (corpus, family), points in curves.items():
            loss = loss_at(points, cost, budget)
            column = f"{corpus.title()}, {budget / scale:.3g} {unit}"
            yield family, column, "–" if loss is None else f"{loss:.3f}"


def _exponents(curves: Curves) -> Iterator[Cell]:
    for (corpus, family), points in curves.items():
        if len(points) >= FEWEST_SIZES:
            law = power_law([(point.parameters, point.loss) for point in points])
            text = "{:.3f} ({:.3f} to {:.3f})".format(law["exponent"], *law["exponent_interval"])
            yield family, corpus.title(), text


def _generation(results: Path) -> Iterator[Cell]:
    for record in _records(results / "speed.jsonl"):
        for each in record["generation"]:
            memory = f", {each['peak_mb']:,.0f} MiB" if each["peak_mb"] else ""
            column = f"{_label(record)}, after {each['context']:,}"
            yield _family(record), column, f"{each['ms']:.2f} ms{memory}"


def _recall(results: Path) -> Iterator[Cell]:
    for each in _records(results / "recall.jsonl"):
        column = f"{each['pairs']} pairs, {each['distance']} between"
        yield _family(each), column, f"{each['accuracy']:.2f}"


def tables(curves: Curves, results: Path) -> dict[str, str]:
    cells = {
        "Loss at equal parameters and tokens": _by_size(curves, _loss),
        "A run's PFLOP and seconds": _costs(curves),
        "Loss at equal FLOPs and at equal seconds": _at_equal(curves),
        "b in loss = a · parameters^b, with its 95% interval": _exponents(curves),
        "Recall": _recall(results),
        "Loss in the first and the last eighth of a long row": _by_size(curves, _far),
        "A generated token": _generation(results),
        "The shares of x and of g that are not zero": _by_size(curves, _active),
    }
    return {title: table(each) for title, each in cells.items()}


def draw(curves: Curves, folder: Path) -> None:
    """study.png has the loss against each cost, and study_length.png the loss along a long row."""
    corpora = list(dict.fromkeys(corpus for corpus, _ in curves))
    scaling = Figure(figsize=(11, 3.2 * len(corpora)), dpi=110, layout="constrained")
    length = Figure(figsize=(11, 3.6), dpi=110, layout="constrained")
    rows = scaling.subplots(len(corpora), len(COSTS), sharey="row", squeeze=False)
    [along] = length.subplots(1, len(corpora), squeeze=False)
    for (corpus, family), points in curves.items():
        index, loss = corpora.index(corpus), f"Loss on {corpus}, nats a byte"
        color = f"C{list(FAMILIES).index(family)}"
        style = {"marker": "o", "label": FAMILIES[family], "color": color}
        for (cost, label), panel in zip(COSTS.items(), rows[index], strict=True):
            line = worth_their_cost(points, cost)
            panel.plot([getattr(x, cost) for x in line], [x.loss for x in line], **style)
            panel.scatter([getattr(x, cost) for x in points], [x.loss for x in points], c=color)
            panel.set(xscale="log", xlabel=label, ylabel=loss if cost == "parameters" else "")
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            panel.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
        windows = points[-1].first.get("by_position", [])
        along[index].plot(range(1, len(windows) + 1), windows, **style)
        along[index].set(xlabel="Position, in training rows", ylabel=loss)
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in (("study", scaling), ("study_length", length)):
        for panel in figure.axes:
            panel.grid(color="#e9ecef")
        names = figure.axes[0].get_legend_handles_labels()
        figure.legend(*names, loc="outside upper center", ncols=len(FAMILIES), frameon=False)
        figure.savefig(folder / f"{name}.png")


def report(folder: Path, results: Path = FOLDER / "results") -> None:
    curves = read_curves(results)
    for title, text in tables(curves, results).items():
        print(f"### {title}\n\n{text}")
    draw(curves, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m study.report", description=__doc__.split("\n")[0])
    parser.add_argument("folder", type=Path, help="gets study.png and study_length.png")
    report(parser.parse_args().folder)
