"""A comparison's runs and groups as table columns, and its runs as CSV."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

from dragon_exp.compare.comparison import Entry
from dragon_exp.compare.text_table import Column

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def run_columns(runs: Sequence[Entry]) -> list[Column]:
    return [
        Column("run", [run["name"] for run in runs]),
        *_settings(runs),
        Column("step", [_number(run["step"], ",.0f") for run in runs], True),
        *_metric_columns(runs, _number),
        Column("status", [run["status"] for run in runs]),
    ]


def group_columns(groups: Sequence[Entry]) -> list[Column]:
    """Empty where no group has several runs, since it would repeat the runs' table."""
    if all(len(group["runs"]) < 2 for group in groups):
        return []
    counts = Column("n", [str(group["n"]) for group in groups], True)
    return [*_settings(groups), counts, *_metric_columns(groups, _mean_and_std)]


def _settings(entries: Sequence[Entry]) -> list[Column]:
    columns = [
        Column(key, [_setting(entry["config"][key]) for entry in entries])
        for key in entries[0]["config"]
    ]
    sizes = [_number(entry["parameters"], ",") for entry in entries]
    return columns + [Column("parameters", sizes, True)] * (len(set(sizes) - {"-"}) > 1)


def _metric_columns(entries: Sequence[Entry], write: Callable[[Any, str], str]) -> list[Column]:
    def column(heading: str, key: str, form: str) -> list[Column]:
        cells = [write(entry[key], form) for entry in entries]
        return [Column(heading, cells, True)] if set(cells) != {"-"} else []

    some_have_no_tokens = any(
        write(entry["tokens_per_second"], "f") == "-" != write(entry["steps_per_second"], "f")
        for entry in entries
    )
    return [
        *column("final loss", "final_loss", "loss"),
        *column("best loss", "best_loss", "loss"),
        *(
            column("bits/byte", "bits_per_byte", "loss")
            * ("data.tokenizer" in entries[0]["config"])
        ),
        *column("tokens/s", "tokens_per_second", ",.0f"),
        *(column("steps/s", "steps_per_second", ",.1f") * some_have_no_tokens),
        *column("seconds", "train_seconds", ",.1f"),
        *column("peak MiB", "peak_memory_mb", ",.0f"),
    ]


def _setting(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _number(value: Any, form: str) -> str:
    return format(value, _form(value, form)) if isinstance(value, int | float) else "-"


def _mean_and_std(average: Entry, form: str) -> str:
    mean, std = average["mean"], average["std"]
    return _number(mean, form) + ("" if std is None else f" ± {std:{_form(mean, form)}}")


def _form(value: float, form: str) -> str:
    if form != "loss":
        return form
    return ".4f" if value == 0 or 0.01 <= abs(value) < 1e4 else ".2e"


def as_csv(runs: Sequence[Entry]) -> str:
    """A row for each run, with unrounded numbers."""
    out = io.StringIO()
    rows = [
        {"name": run["name"], **run["config"], **{k: v for k, v in run.items() if k != "config"}}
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
