"""`eval RUN [data.KEY=VALUE] [--data PATH] [--by-position]`"""

import argparse
from pathlib import Path
from typing import Any

from dragon_exp.cli.options import Parser, add_run, command_parser
from dragon_exp.cli.output import write_output
from dragon_exp.compare.text_table import Column, as_text, one_line
from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import StoredModel, find_stored

_PLOT_KINDS = (".png", ".svg", ".pdf")


def parser() -> Parser:
    parser = command_parser("eval")
    add_run(parser)
    add = parser.add_argument
    add(
        "overrides", nargs="*", metavar="KEY=VALUE", help="a key of data or task, such as data.path"
    )
    add("--data", metavar="PATH", help="files to read in place of the run's validation set")
    add("--encoding", help="their encoding, if it is not the run's")
    add("--max-tokens", type=int, metavar="N", help="most targets, in place of data.val_max_tokens")
    add = parser.add_argument_group("loss against position").add_argument
    add("--by-position", action="store_true", help="read far past the training window")
    add("--windows", type=int, metavar="N", help="how far, in training windows (default: 16)")
    add("--beside", action="append", metavar="RUN", help="another model to read the same text")
    add(
        "--plot",
        nargs="?",
        const="by-position.png",
        metavar="FILE",
        help="draw it, as PNG, SVG or PDF (default: by-position.png)",
    )
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    _check(options)
    stored = find_stored(options.run)
    keys = {"encoding": options.encoding, "val_max_tokens": options.max_tokens}
    given = {key: value for key, value in keys.items() if value is not None}
    if options.by_position:
        return _by_position(stored, given, options)
    from dragon_exp.inference.evaluate import evaluate

    return evaluate(
        stored, options.device, options.data, given, options.trust_code, options.overrides
    )


def _check(options: argparse.Namespace) -> None:
    for flag, value in (("--max-tokens", options.max_tokens), ("--windows", options.windows)):
        if value is not None and value < 1:
            raise UsageError(f"{flag} must be at least 1.")
    for name in ("windows", "beside", "plot"):
        if getattr(options, name) is not None and not options.by_position:
            raise UsageError(f"--{name} needs --by-position.")
    if options.plot is not None:
        path = user_path(options.plot, "--plot")
        if path.suffix.lower() not in _PLOT_KINDS or path.is_dir():
            raise UsageError(f"--plot {options.plot} must name a .png, .svg or .pdf file.")


def _by_position(
    stored: StoredModel, data_keys: dict[str, Any], options: argparse.Namespace
) -> dict[str, Any]:
    beside = options.beside or []
    runs = [stored, *map(find_stored, beside)]
    from dragon_exp.inference.by_position import by_position

    reports = by_position(
        runs,
        options.windows,
        options.device,
        options.data,
        data_keys,
        options.trust_code,
        options.overrides,
    )
    given = [options.run, *beside]
    names = [Path(name).expanduser().resolve().name for name in given]
    for report, name in zip(reports, names if len({*names}) == len(names) else given, strict=True):
        report["name"] = one_line(name)
    if options.plot:
        from dragon_exp.inference.position_chart import draw  # imports matplotlib

        write_output(options.plot, draw(reports, Path(options.plot).suffix[1:].lower()))
    return reports[0] | {"beside": reports[1:], "plot": options.plot}


def show(report: dict[str, Any]) -> None:
    print(f"{report['path']}\nStep {report['step']}, {report['targets']:,} targets")
    metrics = [key for key in report if key.startswith("val/")]
    for key in metrics:
        print(f"{key:<{max(map(len, metrics)) + 2}}{report[key]:.4f}")
    if rows := report.get("by_position"):
        columns = [
            Column("window", [str(number) for number in range(1, len(rows) + 1)], True),
            Column("positions", [f"{row['start']}-{row['stop'] - 1}" for row in rows], True),
            Column("targets", [f"{row['targets']:,}" for row in rows], True),
        ]
        for each in (report, *report["beside"]):
            losses = [row["loss"] for row in each["by_position"]]
            cells = ["" if loss is None else f"{loss:.4f}" for loss in losses]
            columns.append(Column(each["name"] if report["beside"] else "loss", cells, True))
        print(as_text(columns))
        if not report["plot"]:
            print("Add --plot to draw it.")
