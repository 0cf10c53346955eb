"""`export RUN --out PATH`"""

import argparse
from typing import Any

from dragon_exp.cli.options import Parser, add_run, command_parser
from dragon_exp.config.paths import user_path
from dragon_exp.runs.stored import find_stored


def parser() -> Parser:
    parser = command_parser("export")
    add_run(parser, device=False)
    add = parser.add_argument
    add("--out", required=True, metavar="PATH", help="the file to write, or for hf the folder")
    add(
        "--format",
        choices=["safetensors", "hf", "onnx", "bdh"],
        default="safetensors",
        help="safetensors with config and tokenizer (default), a folder for transformers, the step "
        "for one token as ONNX, or a state dict for the BDH authors' code",
    )
    add("--force", action="store_true", help="replace an earlier export at PATH")
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    stored, out = find_stored(options.run), user_path(options.out, "--out")
    from dragon_exp.inference.export import export

    return export(stored, out, options.format, options.force, options.trust_code)


def show(report: dict[str, Any]) -> None:
    print(f"Wrote {report['path']} ({report['bytes'] / 1e6:,.1f} MB, step {report['step']})")
    for name, about in report.get("packed", {}).items():
        ratio = about["master_bytes"] / about["packed_bytes"]
        print(f"{name} is packed as {about['format']}, {ratio:.1f} times smaller than fp32")
    if "bdh_config" in report:
        arguments = ", ".join(f"{key}={value}" for key, value in report["bdh_config"].items())
        print(f"Their code loads it into BDH(BDHConfig({arguments}))")
