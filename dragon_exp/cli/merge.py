"""`merge RUN RUN... --out FILE`"""

import argparse
import math
from typing import Any

from dragon_exp.cli.options import Parser, command_parser
from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import find_stored


def parser() -> Parser:
    parser = command_parser("merge")
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="run folders, checkpoints or exported files")
    add("--out", required=True, metavar="FILE", help="the export to write")
    add(
        "--mode",
        choices=["average", "heads"],
        default="average",
        help="average the weights (default), or put Dragons' heads side by side",
    )
    add("--weights", metavar="A,B", help="a number for each RUN (default: equal ones)")
    add("--force", action="store_true", help="replace FILE if it exists")
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    if len(options.runs) < 2:
        raise UsageError("merge needs at least two models. To write one as a file, use export.")
    shares, out = _shares(options.weights, len(options.runs)), user_path(options.out, "--out")
    models = [find_stored(name) for name in options.runs]
    from dragon_exp.inference.export import export
    from dragon_exp.inference.merge import average, join_heads

    merged = (average if options.mode == "average" else join_heads)(models, shares)
    return export(merged, out, "safetensors", options.force) | {
        "mode": options.mode,
        "parameters": sum(tensor.numel() for tensor in (merged.weights or {}).values()),
        "models": [
            {"path": str(model.path), "step": model.step, "share": share}
            for model, share in zip(models, shares, strict=True)
        ],
    }


def _shares(text: str | None, count: int) -> list[float]:
    try:
        weights = [1.0] * count if text is None else [float(each) for each in text.split(",")]
    except ValueError:
        weights = []
    if len(weights) != count or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise UsageError(
            f"--weights needs {count} numbers between commas, one for each model. None may be "
            "negative, and at least one must be above 0."
        )
    return [weight / sum(weights) for weight in weights]


def show(report: dict[str, Any]) -> None:
    for model in report["models"]:
        print(f"{model['share']:6.1%}  {model['path']}")
    size = f"{report['parameters']:,} parameters, {report['bytes'] / 1e6:,.1f} MB"
    print(f"Wrote {report['path']} ({size})")
