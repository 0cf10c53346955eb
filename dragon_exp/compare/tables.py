"""A comparison's runs and groups as table columns, and its runs as CSV."""

import csv
import io
from collections.abc import Callable, Collection, Sequence
from typing import Any

from dragon_exp.compare.comparison import Entry
from dragon_exp.compare.selection import written
from dragon_exp.compare.text_table import Column, width_of

SIZES = {"parameters": "parameters", "non_embedding_parameters": "non-embedding", "flops": "FLOPs"}
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")
# The ranks of columns. Those that the user names get _ALWAYS.
_ALWAYS, _METRIC, _SIZE, _SETTING, _DETAIL = range(5)


def run_columns(runs: Sequence[Entry], asked: Collection[str] = ()) -> list[Column]:
    """`asked` are the keys that --metric and --sort name."""
    steps = [number(run["step"], ",.0f") for run in runs]
    return [
        Column("run", [run["name"] for run in runs]),
        *_settings(runs, asked),
        *_sizes(runs, asked),
        Column("step", steps, True, _rank("step", asked, _SIZE if _vary(steps) else _DETAIL)),
        *_metric_columns(runs, number, asked),
        Column("status", [run["status"] for run in runs]),
    ]


def group_columns(
    groups: Sequence[Entry], asked: Collection[str] = (), width: int | None = None
) -> list[Column]:
    """Empty where no group has several runs, since it would repeat the runs' table.

    The keys tell groups apart. If they do not all fit in `width`, a run's name stands for them.
    """
    if all(len(group["runs"]) < 2 for group in groups):
        return []
    keys = [column._replace(rank=_ALWAYS) for column in _settings(groups, asked)]
    counts = Column("n", [str(group["n"]) for group in groups], True)
    figures = [*_sizes(groups, asked), counts, *_metric_columns(groups, _mean_and_std, asked)]
    if width and width_of([each for each in keys + figures if each.rank == _ALWAYS]) > width:
        keys = [Column("first run", [group["runs"][0] for group in groups])]
    return keys + figures


def law_columns(laws: Sequence[Entry]) -> list[Column]:
    def fitted(write: Callable[[Entry], str]) -> list[str]:
        return ["-" if law["problem"] else write(law) for law in laws]

    return [
        Column("family", [law["family"] for law in laws]),
        Column("x", [SIZES[law["against"]] for law in laws]),
        Column("sizes", [str(len(law["points"])) for law in laws], True),
        Column("a", fitted(lambda law: f"{law['coefficient']:.4g}"), True),
        Column("b", fitted(lambda law: f"{law['exponent']:.4f}"), True),
        Column(
            "95% interval of b",
            fitted(lambda law: "{:.4f} to {:.4f}".format(*law["exponent_interval"])),
            True,
        ),
        Column("worst miss", fitted(lambda law: f"{law['worst_miss']:.1%}"), True, _DETAIL),
    ]


def law_problems(laws: Sequence[Entry]) -> list[str]:
    return [
        f"No fit for {law['family']} against {SIZES[law['against']]}: {law['problem']}."
        for law in laws
        if law["problem"]
    ]


def _rank(key: str, asked: Collection[str], otherwise: int) -> int:
    return _ALWAYS if key in asked else otherwise


def _vary(cells: Sequence[str]) -> bool:
    return len(set(cells) - {"-"}) > 1


def _settings(entries: Sequence[Entry], asked: Collection[str]) -> list[Column]:
    return [
        Column(key, [_setting(x["config"][key]) for x in entries], rank=_rank(key, asked, _SETTING))
        for key in entries[0]["config"]
    ]


def _sizes(entries: Sequence[Entry], asked: Collection[str]) -> list[Column]:
    columns = []
    for key, heading in SIZES.items():
        cells = [number(entry[key], ".2e" if key == "flops" else ",") for entry in entries]
        rank = _rank(key, asked, _SIZE if key == "parameters" else _DETAIL)
        columns += [Column(heading, cells, True, rank)] * (key in asked or _vary(cells))
    return columns


def _metric_columns(
    entries: Sequence[Entry], write: Callable[[Any, str], str], asked: Collection[str]
) -> list[Column]:
    def column(heading: str, key: str, form: str, rank: int = _DETAIL) -> list[Column]:
        cells = [write(entry[key], form) for entry in entries]
        return [Column(heading, cells, True, _rank(key, asked, rank))] * (set(cells) != {"-"})

    def metric(key: str) -> Column:
        cells = [write(entry["metrics"][key], "loss") for entry in entries]
        return Column(key, cells, True, _rank(key, asked, _METRIC))

    some_have_no_tokens = any(
        write(entry["tokens_per_second"], "f") == "-" != write(entry["steps_per_second"], "f")
        for entry in entries
    )
    tokenizers_differ = "data.tokenizer" in entries[0]["config"]
    return [
        *column("final loss", "final_loss", "loss", _ALWAYS),
        *column("best loss", "best_loss", "loss"),
        *(
            column("bits/byte", "bits_per_byte", "loss", _METRIC)
            * (tokenizers_differ or "bits_per_byte" in asked)
        ),
        *map(metric, entries[0]["metrics"]),
        *column("tokens/s", "tokens_per_second", ",.0f"),
        *(
            column("steps/s", "steps_per_second", ",.1f")
            * (some_have_no_tokens or "steps_per_second" in asked)
        ),
        *column("seconds", "train_seconds", ",.1f"),
        *column("peak MiB", "peak_memory_mb", ",.0f"),
    ]


def _setting(value: Any) -> str:
    return "-" if value is None else written(value)


def number(value: Any, form: str) -> str:
    """`form` is a format, or `loss` for four decimals where they suit the value."""
    return format(value, _form(value, form)) if isinstance(value, int | float) else "-"


def _mean_and_std(average: Entry, form: str) -> str:
    mean, std = average["mean"], average["std"]
    return number(mean, form) + ("" if std is None else f" ± {std:{_form(mean, form)}}")


def _form(value: float, form: str) -> str:
    if form != "loss":
        return form
    return ".4f" if value == 0 or 0.01 <= abs(value) < 1e4 else ".2e"


def as_csv(runs: Sequence[Entry]) -> str:
    """A row for each run, with unrounded numbers."""
    out = io.StringIO()
    rows = [
        {"name": run["name"], **run["config"]}
        | {key: value for key, value in run.items() if key not in ("config", "metrics")}
        | run.get("metrics", {})
        for run in runs
    ]
    writer = csv.writer(out)
    writer.writerow(rows[0])
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    return out.getvalue()


def _csv_cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    text = _setting(value)
    # A spreadsheet would run such text as a formula.
    return f"'{text}" if text.startswith(_FORMULA) or text.lstrip().startswith(_FORMULA) else text
