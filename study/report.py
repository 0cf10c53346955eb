"""Print the study's tables as Markdown, and draw its picture.

python -m study.report SWEEP PICTURE.png
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from dragon_exp.compare.scaling import FEWEST_SIZES, power_law
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.rows import read_rows

FAMILIES = {"dragon": "The authors' Dragon", "plus": "dragon_plus", "gpt": "GPT", "llama": "Llama"}
COSTS = {"parameters": "Parameters", "flops": "FLOPs", "seconds": "Seconds"}


class Point(NamedTuple):
    """One model on one corpus, over its seeds."""

    parameters: int
    flops: float
    seconds: float
    losses: list[float]
    measured: dict[str, Any]

    @property
    def loss(self) -> float:
        return statistics.mean(self.losses)


Corpus = dict[str, list[Point]]  # by family, from small to large


def _flops_per_token(config: Any, parameters: int) -> float:
    if counted := config.model.flops_per_token(256, config.data.seq_len):
        return counted
    # The Llama's are counted as the GPT's are: every matrix but the embedding, and attention.
    sizes = config.model.arguments
    attention = sizes["n_layer"] * config.data.seq_len * sizes["n_embd"]
    return 6 * (parameters - 256 * sizes["n_embd"] + attention)


def _point(runs: Sequence[RunFolder]) -> Point:
    config: Any = runs[0].config()
    parameters = runs[0].spec()["model"]["parameters"]
    steps = config.trainer.max_steps
    rows = [row for run in runs for row in read_rows(run.metrics_file)]
    step_seconds = [row["perf/step_seconds"] for row in rows if "perf/step_seconds" in row]
    files = [file for run in runs if (file := run.path / "measured.json").exists()]
    return Point(
        parameters,
        _flops_per_token(config, parameters) * steps * config.data.batch_size * config.data.seq_len,
        statistics.median(step_seconds) * steps,  # the median leaves compiling out
        [run.summary()["last"]["val/loss"] for run in runs],
        json.loads(files[0].read_text()) if files else {},
    )


def read_points(sweep: Path) -> dict[str, Corpus]:
    groups = defaultdict(list)
    for run in (RunFolder(file.parent) for file in sorted(sweep.rglob("summary.json"))):
        if run.summary()["status"] == "finished":
            config: Any = run.config()
            size = run.spec()["model"]["parameters"]
            groups[Path(config.data.path).parent.name, config.run.tags[0], size].append(run)
    corpora: dict[str, Corpus] = defaultdict(lambda: defaultdict(list))
    for corpus, family, size in sorted(groups, key=lambda key: ([*FAMILIES].index(key[1]), key[2])):
        corpora[corpus][family].append(_point(groups[corpus, family, size]))
    return corpora


def loss_at(points: Sequence[Point], cost: str, budget: float) -> float | None:
    """Between two measured sizes, on a line in log-log. Nothing is extrapolated."""
    x, y = np.log(sorted((getattr(point, cost), point.loss) for point in points)).T
    if x[0] <= np.log(budget) <= x[-1]:
        return float(np.exp(np.interp(np.log(budget), x, y)))
    return None


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(map(str, x))} |\n" for x in lines)


def _each(corpus: Corpus, cells: Callable[[Point], Sequence[object]]) -> Iterator[list[object]]:
    for family, points in corpus.items():
        for point in points:
            if found := cells(point):
                yield [FAMILIES[family], f"{point.parameters / 1e6:.2f}M", *found]


def _losses(point: Point) -> list[object]:
    spread = f" ± {statistics.stdev(point.losses):.3f}" if len(point.losses) > 1 else ""
    costs = [f"{point.flops:.2e}", f"{point.seconds:.1f}"]
    return [f"{point.loss:.3f}{spread}", len(point.losses), *costs]


def _at_equal(corpus: Corpus, cost: str) -> Iterator[list[object]]:
    """The budgets are what the sizes of dragon_plus and of the GPT took."""
    for budget in sorted(getattr(x, cost) for key in ("plus", "gpt") for x in corpus.get(key, ())):
        losses = [loss_at(points, cost, budget) for points in corpus.values()]
        if sum(loss is not None for loss in losses) > 1:
            yield [f"{budget:.3g}", *("" if loss is None else f"{loss:.3f}" for loss in losses)]


def _laws(corpus: Corpus) -> Iterator[list[object]]:
    for family, points in corpus.items():
        if len(points) >= FEWEST_SIZES:
            law = power_law([(point.parameters, point.loss) for point in points])
            interval = "{:.3f} to {:.3f}".format(*law["exponent_interval"])
            yield [FAMILIES[family], f"{law['exponent']:.3f}", interval]


def _beyond(point: Point) -> list[object]:
    windows = point.measured.get("by_position")
    return [f"{windows[index]:.3f}" for index in (0, 1, -1)] if windows else []


def _generation(point: Point) -> list[object]:
    return [
        f"{each['ms']:.2f} ms" + (f", {each['peak_mb']:,.0f} MiB" if each["peak_mb"] else "")
        for each in point.measured.get("generation", ())
    ]


def _sparsity(point: Point) -> list[object]:
    return [f"{share:.1%}" for share in (point.measured.get("sparsity") or {}).values()]


def tables(name: str, corpus: Corpus) -> Iterator[str]:
    model = ["Model", "Parameters"]
    header = [*model, "Loss", "Seeds", "FLOPs", "Seconds"]
    yield _table(f"{name}: equal parameters and tokens", header, _each(corpus, _losses))
    for cost in ("flops", "seconds"):
        header = [COSTS[cost], *map(FAMILIES.__getitem__, corpus)]
        yield _table(f"{name}: equal {COSTS[cost]}", header, _at_equal(corpus, cost))
    yield _table(f"{name}: loss = a · parameters^b", ["Model", "b", "95% interval"], _laws(corpus))
    for title, columns, cells in (
        ("beyond the training length", ["First window", "Second", "Last"], _beyond),
        ("a generated token", ["After one window", "After all"], _generation),
        ("active neurons", ["x", "g"], _sparsity),
    ):
        yield _table(f"{name}: {title}", [*model, *columns], _each(corpus, cells))


def draw(corpora: dict[str, Corpus], file: Path) -> None:
    figure = Figure(figsize=(11, 3.2 * len(corpora)), dpi=110, layout="constrained")
    rows = figure.subplots(len(corpora), len(COSTS), sharey="row", squeeze=False)
    for (name, corpus), panels in zip(corpora.items(), rows, strict=True):
        for (cost, label), panel in zip(COSTS.items(), panels, strict=True):
            for family, points in corpus.items():
                x, y = [getattr(point, cost) for point in points], [point.loss for point in points]
                panel.plot(x, y, marker="o", label=FAMILIES[family])
            panel.set(xscale="log", xlabel=label)
            panel.grid(color="#e9ecef")
        panels[0].set_ylabel(f"Loss on {name}, nats a byte")
    rows[0, 0].legend(frameon=False)
    figure.savefig(file)


def report(sweep: Path, picture: Path) -> None:
    if not (corpora := read_points(sweep)):
        raise SystemExit(f"{sweep} has no finished run. Give the folder of the sweep final.yaml.")
    for name, corpus in corpora.items():
        print(*tables(name, corpus), sep="\n")
    draw(corpora, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m study.report", description=__doc__.split("\n")[0])
    parser.add_argument("sweep", type=Path, help="the folder of the reported runs")
    parser.add_argument("picture", type=Path, help="a PNG file to write")
    options = parser.parse_args()
    report(options.sweep, options.picture)
