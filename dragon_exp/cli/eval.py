"""`eval RUN [--data PATH]`"""

import argparse
from typing import Any

from dragon_exp.cli.options import Parser, add_run, command_parser
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import find_stored


def parser() -> Parser:
    parser = command_parser("eval")
    add_run(parser)
    add = parser.add_argument
    add("--data", metavar="PATH", help="files to read in place of the run's validation set")
    add("--encoding", help="their encoding, if it is not the run's")
    add("--max-tokens", type=int, metavar="N", help="most targets, in place of data.val_max_tokens")
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    stored = find_stored(options.run)
    if options.max_tokens is not None and options.max_tokens < 1:
        raise UsageError("--max-tokens must be at least 1.")
    from dragon_exp.workflows.trained import evaluate

    keys = {"encoding": options.encoding, "val_max_tokens": options.max_tokens}
    given = {key: value for key, value in keys.items() if value is not None}
    return evaluate(stored, options.device, options.data, given, options.trust_code)


def show(report: dict[str, Any]) -> None:
    print(f"{report['path']}\nStep {report['step']}, {report['targets']:,} targets")
    for key, value in report.items():
        if key.startswith("val/"):
            print(f"{key:<20}{value:.4f}")
