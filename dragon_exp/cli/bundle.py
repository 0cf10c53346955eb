"""`bundle FILE [overrides]`"""

import argparse
from pathlib import Path
from typing import Any

from dragon_exp.cli.options import Parser, add_config_dir, command_parser, sources_of
from dragon_exp.cli.output import display_path, print_jobs, print_next, resume_arguments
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
    resume = resume_arguments(options, display_path(result.dir))
    return {
        "name": bundle.name,
        "dir": str(result.dir),
        "status": result.status,
        "exit_code": result.exit_code,
        "stages": [stage.to_json() for stage in result.stages],
        "continue_with": ["bundle", options.file, *resume],
    }


def show(report: dict[str, Any]) -> None:
    print_jobs("stage", report["stages"])
    use = ["eval", display_path(Path(report["stages"][-1]["dir"]))]
    first = use if report["status"] == "finished" else report["continue_with"]
    print_next([first, ["compare", display_path(Path(report["dir"]))]])
