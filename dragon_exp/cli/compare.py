"""`compare DIR...`"""

import argparse
from typing import Any

from dragon_exp.cli.options import Parser, command_parser
from dragon_exp.cli.output import write_output
from dragon_exp.compare.comparison import compare
from dragon_exp.compare.tables import as_csv, group_columns, run_columns
from dragon_exp.compare.text_table import as_text, one_line
from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.scan import scan_runs


def parser() -> Parser:
    parser = command_parser("compare")
    add = parser.add_argument
    add("dirs", nargs="+", metavar="DIR", help="a run, a sweep, or any folder above runs")
    add("--csv", nargs="?", const="-", metavar="FILE", help="a row a run; printed without FILE")
    add(
        "--html",
        nargs="?",
        const="compare.html",
        metavar="FILE",
        help="one page with the loss curves (default: compare.html)",
    )
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.json and options.csv == "-":
        raise UsageError("--json and --csv would both be printed. Give --csv a file's name.")
    for flag, name in (("--csv", options.csv), ("--html", options.html)):
        if name is not None and user_path(name, flag).is_dir():
            raise UsageError(f"{flag} {name} is a folder. Name a file, or put {flag} last.")
    comparison = compare(scan_runs(options.dirs))
    for warning in comparison.warnings:
        log.warning(warning)
    if options.html:
        from dragon_exp.compare.page import as_html  # imports matplotlib

        write_output(options.html, as_html(comparison).encode(errors="backslashreplace"))
    if options.csv == "-":
        return {"csv": as_csv(comparison.runs)}
    if options.csv:
        write_output(options.csv, as_csv(comparison.runs).encode(errors="backslashreplace"))
    return {"runs": comparison.runs, "groups": comparison.groups}


def show(report: dict[str, Any]) -> None:
    if "csv" in report:
        print(report["csv"].replace("\r\n", "\n"), end="")
        return
    print(as_text(run_columns(report["runs"])))
    if columns := group_columns(report["groups"]):
        print(f"\nOver seeds (mean ± standard deviation of finished runs)\n{as_text(columns)}")
    for index, run in enumerate(run for run in report["runs"] if run["problem"]):
        cause = run["problem"].strip().rpartition("\n")[2]  # a traceback's last line
        print("\n" * (index == 0) + one_line(f"{run['name']}: {cause}"))
