"""What a run, a sweep or a bundle prints at its end: a table, and the commands to give next."""

import argparse
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dragon_exp.cli.options import PROGRAM
from dragon_exp.compare.text_table import Column, as_text
from dragon_exp.runs.console import log


def shown(path: Path) -> str:
    here = Path.cwd()
    return f"./{path.relative_to(here)}" if path.is_relative_to(here) else str(path)


def print_next(commands: Sequence[Sequence[str]]) -> None:
    log.info("Next:\n" + "\n".join(f"  {PROGRAM} {shlex.join(command)}" for command in commands))


def continuation(options: argparse.Namespace, path: str) -> list[str]:
    """The arguments that go on with what stopped in `path`."""
    flags = ["--trust-code"] if options.trust_code else []
    for name, default in (("config_dir", None), ("config_path", None), ("config_name", "config")):
        if getattr(options, name, default) != default:
            flags += [f"--{name.replace('_', '-')}", getattr(options, name)]
    spent = ("trainer.stop_at", "run.mode", "run.dir")
    kept = [each for each in options.overrides if not each.partition("=")[0].endswith(spent)]
    if getattr(options, "config_path", None):  # a stored config keeps the step that it stopped at
        kept.append("trainer.stop_at=null")
    return [*flags, *kept, f"run.dir={path}"]


def print_outcomes(heading: str, outcomes: Sequence[Mapping[str, Any]]) -> None:
    """A row is never wrapped or cut, since its name is a folder's."""

    def figures(name: str, key: str, form: str) -> Column:
        cells = ["-" if each[key] is None else format(each[key], form) for each in outcomes]
        return Column(name, cells, True)

    columns = [
        Column(heading, [each["name"] for each in outcomes]),
        Column("status", [each["status"] for each in outcomes]),
        figures("step", "step", "d"),
        figures("last val/loss", "last_loss", ".4f"),
        figures("best val/loss", "best_loss", ".4f"),
    ]
    if any(each["solved"] is not None for each in outcomes):  # GDPO's loss is not a warm-up's
        columns.append(figures("val/solved", "solved", ".1%"))
    log.info(f"\n{as_text(columns)}\n")
