"""`compare DIR...`"""

import argparse
import shutil
from typing import Any

from dragon_exp.cli.options import Parser, command_parser
from dragon_exp.cli.output import write_output
from dragon_exp.compare.comparison import compare
from dragon_exp.compare.selection import Condition
from dragon_exp.compare.tables import as_csv, group_columns, law_columns, law_problems, run_columns
from dragon_exp.compare.text_table import Column, as_text, fitted_text, one_line
from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.scan import scan_runs

_PIPE = (160, 24)  # the size to assume if the output is no terminal


def parser() -> Parser:
    parser = command_parser("compare")
    add = parser.add_argument
    add("dirs", nargs="+", metavar="DIR", help="a run, a sweep, or any folder above runs")
    add("--metric", action="append", metavar="KEY", help="show any logged metric; may be repeated")
    add("--sort", metavar="KEY", help="a config key, a metric or a field (default: final_loss)")
    add("--reverse", action="store_true", help="highest first")
    add(
        "--where",
        action="append",
        metavar="KEY=VALUE",
        help="keep the runs that match; also !=, <, <=, > and >=; may be repeated",
    )
    add("--fit", action="store_true", help="fit power laws of loss against size and compute")
    add("--wide", action="store_true", help="print every column, however wide the terminal is")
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
    if options.fit and options.csv == "-" and not options.html:
        raise UsageError("--fit and --csv would both be printed. Give --csv a file's name.")
    where, metrics = [*map(Condition.parse, options.where or ())], options.metric or []
    comparison = compare(scan_runs(options.dirs), metrics, where, options.sort, options.reverse)
    laws = []
    if options.fit:
        from dragon_exp.compare.scaling import fit_laws  # imports numpy

        laws = fit_laws(comparison)
    for warning in comparison.warnings:
        log.warning(warning)
    if options.html:
        from dragon_exp.compare.page import as_html  # imports matplotlib

        write_output(options.html, as_html(comparison, laws).encode(errors="backslashreplace"))
    if options.csv == "-":
        return {"csv": as_csv(comparison.runs)}
    if options.csv:
        write_output(options.csv, as_csv(comparison.runs).encode(errors="backslashreplace"))
    report: dict[str, Any] = {"runs": comparison.runs, "groups": comparison.groups}
    if laws:
        report["fits"] = laws
    if not options.json:  # for `show`
        report["width"] = None if options.wide else shutil.get_terminal_size(_PIPE).columns
        report["asked"] = [*metrics, options.sort]
    return report


def show(report: dict[str, Any]) -> None:
    if "csv" in report:
        print(report["csv"].replace("\r\n", "\n"), end="")
        return
    width, asked = report["width"], report["asked"]

    def table(columns: list[Column]) -> str:
        return fitted_text(columns, width) if width else as_text(columns)

    print(table(run_columns(report["runs"], asked)))
    if columns := group_columns(report["groups"], asked, width):
        print(f"\nOver seeds (mean ± standard deviation of finished runs)\n{table(columns)}")
    if laws := report.get("fits"):
        print(f"\nPower laws (final loss = a · x^b)\n{table(law_columns(laws))}")
        for problem in law_problems(laws):
            print(one_line(problem))
    for index, run in enumerate(run for run in report["runs"] if run["problem"]):
        cause = run["problem"].strip().rpartition("\n")[2]  # a traceback's last line
        print("\n" * (index == 0) + one_line(f"{run['name']}: {cause}"))
