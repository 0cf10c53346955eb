"""`sync DIR...`"""

import argparse
from typing import Any

from dragon_exp.cli.options import Parser, command_parser
from dragon_exp.runs.scan import scan_runs


def parser() -> Parser:
    parser = command_parser("sync")
    parser.add_argument("dirs", nargs="+", metavar="DIR", help="a run, or a folder of runs")
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    runs = scan_runs(options.dirs)
    from dragon_exp.training.loggers.wandb_sync import sync  # imports torch

    return {"runs": [{"dir": str(each.folder.path), **sync(each)} for each in runs]}


def show(report: dict[str, Any]) -> None:
    for run in report["runs"]:
        outcome = (
            f"skipped, as {run['skipped']}" if "skipped" in run else f"{run['steps']} steps sent"
        )
        print(f"{run['dir']}: {outcome}")
