"""`list [DIR...]`"""

import argparse
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dragon_exp.cli.options import Parser, command_parser
from dragon_exp.compare.tables import number
from dragon_exp.compare.text_table import Column, as_text
from dragon_exp.config.sections import RunConfig
from dragon_exp.runs.scan import ScannedRun, scan_runs

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def parser() -> Parser:
    parser = command_parser("list")
    about = f"a folder above runs (default: {RunConfig().root})"
    parser.add_argument("dirs", nargs="*", metavar="DIR", help=about)
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    places = options.dirs or filter(Path.exists, [Path(RunConfig().root)])
    runs = map(_entry, scan_runs(places, allow_none=True))
    return {"runs": sorted(runs, key=lambda run: -run["updated"])}


def _entry(run: ScannedRun) -> dict[str, Any]:
    folder, last, times = run.folder, run.metrics()[0], []
    for file in (folder.summary_file, folder.metrics_file, folder.config_file, folder.spec_file):
        with suppress(OSError):
            times.append(file.stat().st_mtime)
    path, here, updated = folder.path, Path.cwd(), max(times, default=0)
    return {
        "name": str(path.relative_to(here) if path.is_relative_to(here) else path),
        "path": str(path),
        "status": run.status,
        "step": last.get("step"),
        "max_steps": run.config and run.config.trainer.max_steps,
        "loss": last.get("val/loss"),
        "updated": updated,
        "age_seconds": max(0, time.time() - updated),
    }


def _age(seconds: float) -> str:
    unit, length = next((each for each in _UNITS if seconds >= each[1]), ("s", 1))
    return f"{seconds // length:.0f} {unit}"


def show(report: dict[str, Any]) -> None:
    if not (runs := report["runs"]):
        print("There is no run yet.")
        return
    steps = ["/".join(number(run[key], ",.0f") for key in ("step", "max_steps")) for run in runs]
    columns = [
        Column("age", [_age(run["age_seconds"]) for run in runs], True),
        Column("status", [run["status"] for run in runs]),
        Column("step", steps, True),
        Column("val/loss", [number(run["loss"], "loss") for run in runs], True),
        Column("run", [run["name"] for run in runs]),  # last, since it may be long
    ]
    print(as_text(columns))
