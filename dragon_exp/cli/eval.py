"""`eval RUN [data.KEY=VALUE] [--data PATH] [--by-position | --choices FILE | --tasks A,B]`"""

import argparse
from pathlib import Path
from typing import Any

from dragon_exp.cli.options import Parser, add_run, command_parser
from dragon_exp.cli.output import write_output
from dragon_exp.compare.tables import number
from dragon_exp.compare.text_table import Column, as_text, one_line, rows_as_text
from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError, require_extra
from dragon_exp.runs.stored import StoredModel, find_stored

_PLOT_KINDS = (".png", ".svg", ".pdf")
# Each option that only some kinds of evaluation take, and those kinds. "" is the plain loss.
_KINDS = ("by_position", "choices", "tasks")
_TAKEN_BY = {
    **dict.fromkeys(("overrides", "data", "max_tokens"), ("", "by_position")),
    "encoding": ("", "by_position", "choices"),
    **dict.fromkeys(("windows", "beside", "plot"), ("by_position",)),
    **dict.fromkeys(("limit", "window", "batch_size"), ("choices", "tasks")),
    **dict.fromkeys(("include_path", "shots"), ("tasks",)),
}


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
    add = parser.add_argument_group("benchmarks").add_argument
    add("--choices", metavar="FILE", help="JSON Lines with a prompt, choices and an answer's index")
    add("--tasks", metavar="A,B", help="tasks of lm-evaluation-harness, or their YAML files")
    add("--include-path", metavar="DIR", help="a folder with tasks of your own")
    add("--shots", type=int, metavar="N", help="solved examples in each prompt of a task")
    add("--limit", type=int, metavar="N", help="only the first N questions, or N of each task")
    add("--window", type=int, metavar="N", help="see at most N tokens back, as in generate")
    add("--batch-size", type=int, metavar="N", help="texts read at once (default: 16)")
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    _check(options)
    stored = find_stored(options.run)
    if options.choices is not None or options.tasks is not None:
        scores = _choices if options.tasks is None else _tasks
        return {"path": str(stored.path), "step": stored.step, **scores(stored, options)}
    keys = {"encoding": options.encoding, "val_max_tokens": options.max_tokens}
    given = {key: value for key, value in keys.items() if value is not None}
    if options.by_position:
        return _by_position(stored, given, options)
    from dragon_exp.inference.evaluation.loss import evaluate

    return evaluate(
        stored, options.device, options.data, given, options.trust_code, options.overrides
    )


def _check(options: argparse.Namespace) -> None:
    for name in ("max_tokens", "windows", "limit", "window", "batch_size", "shots"):
        value, least = getattr(options, name), int(name != "shots")
        if value is not None and value < least:
            raise UsageError(f"{_flag(name)} must be at least {least}.")
    kind, *more = [name for name in _KINDS if getattr(options, name) not in (None, False)] or [""]
    if more:
        raise UsageError(f"{_flag(kind)} and {_flag(more[0])} do not go together. Run eval twice.")
    for name, kinds in _TAKEN_BY.items():
        if getattr(options, name) in (None, []) or kind in kinds:
            continue
        if "" in kinds:
            given = options.overrides[0] if name == "overrides" else _flag(name)
            raise UsageError(f"{given} has no effect on {_flag(kind)}. Remove it.")
        raise UsageError(f"{_flag(name)} needs {' or '.join(map(_flag, kinds))}.")
    if options.plot is not None:
        path = user_path(options.plot, "--plot")
        if path.suffix.lower() not in _PLOT_KINDS or path.is_dir():
            raise UsageError(f"--plot {options.plot} must name a .png, .svg or .pdf file.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _choices(stored: StoredModel, options: argparse.Namespace) -> dict[str, Any]:
    from dragon_exp.tasks.lm.questions import read_questions

    questions = read_questions(options.choices, "--choices", options.encoding)[: options.limit]
    from dragon_exp.inference.evaluation.scoring import answer, scorer_of
    from dragon_exp.inference.trained import open_trained

    trained = open_trained(stored, options.device, options.trust_code)
    return answer(trained, scorer_of(trained, options.window, options.batch_size), questions)


def _tasks(stored: StoredModel, options: argparse.Namespace) -> dict[str, Any]:
    given = filter(None, map(str.strip, options.tasks.split(",")))
    names = [str(user_path(name, "--tasks")) for name in dict.fromkeys(given)]
    if not names:
        raise UsageError("--tasks names no task. Give one or more, as in --tasks piqa,wikitext.")
    folder = options.include_path and user_path(options.include_path, "--include-path")
    if folder and not folder.is_dir():
        raise UsageError(f"--include-path {folder} is no folder. Name one with tasks' YAML files.")
    require_extra("--tasks", "lm_eval", "eval")
    from dragon_exp.inference.evaluation.harness import HarnessModel, find_tasks, run_tasks
    from dragon_exp.inference.evaluation.scoring import scorer_of
    from dragon_exp.inference.trained import open_trained

    manager = find_tasks(names, folder or None)
    trained = open_trained(stored, options.device, options.trust_code)
    model = HarnessModel(trained, scorer_of(trained, options.window, options.batch_size))
    return run_tasks(model, names, manager, options.limit, options.shots)


def _by_position(
    stored: StoredModel, data_keys: dict[str, Any], options: argparse.Namespace
) -> dict[str, Any]:
    beside = options.beside or []
    runs = [stored, *map(find_stored, beside)]
    from dragon_exp.inference.evaluation.by_position import by_position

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
        from dragon_exp.inference.evaluation.position_chart import draw  # imports matplotlib

        write_output(options.plot, draw(reports, Path(options.plot).suffix[1:].lower()))
    return reports[0] | {"beside": reports[1:], "plot": options.plot}


def show(report: dict[str, Any]) -> None:
    if "questions" in report:
        print(f"{report['path']}\nStep {report['step']}, {report['questions']:,} questions")
        for key in ("accuracy", "accuracy_norm", "chance"):
            print(f"{key:<15}{report[key]:.4f} {_error(report.get(f'{key}_stderr'))}".rstrip())
    elif "tasks" in report:
        print(f"{report['path']}\nStep {report['step']}\n{_task_table(report)}")
    else:
        _show_loss(report)


def _error(stderr: float | None) -> str:
    return "" if stderr is None else f"± {stderr:.4f}"


def _task_table(report: dict[str, Any]) -> str:
    """A metric's key is `NAME` or `NAME,FILTER`, and its error's is `NAME_stderr,FILTER`."""
    rows = []
    for task, metrics in report["tasks"].items():
        counts = [str(report[key].get(task, "")) for key in ("examples", "shots")]
        for key, value in metrics.items():
            name, comma, rest = key.partition(",")
            if not name.endswith("_stderr"):
                error = _error(metrics.get(f"{name}_stderr{comma}{rest}"))
                rows.append([task, *counts, key, number(value, "loss"), error])
    headings = ("task", "examples", "shots", "metric", "value", "")
    return rows_as_text([dict(zip(headings, row, strict=True)) for row in rows], ["task", "metric"])


def _show_loss(report: dict[str, Any]) -> None:
    print(f"{report['path']}\nStep {report['step']}, {report['targets']:,} targets")
    metrics = [key for key in report if key.startswith("val/")]
    for key in metrics:
        print(f"{key:<{max(map(len, metrics)) + 2}}{report[key]:.4f}")
    if rows := report.get("by_position"):
        columns = [
            Column("window", [str(count) for count in range(1, len(rows) + 1)], True),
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
