"""`prepare [overrides]`"""

import argparse
from typing import Any

from dragon_exp.cli.options import Parser, add_config, command_parser, config_of
from dragon_exp.cli.output import sources_table
from dragon_exp.runs.console import log


def parser() -> Parser:
    parser = command_parser("prepare")
    add_config(parser)
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    config = config_of(options)
    from dragon_exp.launch.prepare import prepare

    return prepare(config)


def show(report: dict[str, Any]) -> None:
    if "cache" in report:
        print(
            f"{report['train_tokens']:,} tokens to train on and {report['val_tokens']:,} to "
            f"validate on, {'found cached' if report['cached'] else 'written'} in {report['cache']}"
        )
    if "sources" in report:
        print(sources_table(report["sources"]))
    for warning in report.get("warnings", ()):
        log.warning(warning)
    if "summary" in report:
        print(report["summary"])
    print(f"Fingerprint {report['fingerprint']}")
