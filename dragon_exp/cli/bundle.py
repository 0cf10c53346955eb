"""`bundle FILE [overrides]`"""

import argparse
from pathlib import Path
from typing import Any

from dragon_exp.cli.closing import continuation, print_next, print_outcomes, shown
from dragon_exp.cli.options import Parser, add_config_dir, command_parser, sources_of
from dragon_exp.sweep.bundle import run_bundle
from dragon_exp.sweep.bundle_file import read_bundle


def parser() -> Parser:
    parser = command_parser("bundle")
    add = parser.add_argument
    add("file", metavar="FILE", help="a bundle's YAML file, or a ready one: pretrain_finetune")
    add("overrides", nargs="*", metavar="[STAGE:]KEY=VALUE", help="for every stage, or for one")
    add_config_dir(parser)
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    bundle = read_bundle(options.file)
    result = run_bundle(bundle, options.overrides, sources_of(options), options.trust_code)
    return {
        "name": bundle.name,
        "dir": str(result.dir),
        "status": result.status,
        "exit_code": result.exit_code,
        "stages": [stage.to_json() for stage in result.stages],
        "continue_with": ["bundle", options.file, *continuation(options, shown(result.dir))],
    }


def show(report: dict[str, Any]) -> None:
    print_outcomes("stage", report["stages"])
    use = ["eval", shown(Path(report["stages"][-1]["dir"]))]
    first = use if report["status"] == "finished" else report["continue_with"]
    print_next([first, ["compare", shown(Path(report["dir"]))]])
