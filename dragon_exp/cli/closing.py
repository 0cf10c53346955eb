"""What a run, a sweep or a bundle prints at its end: a table, and the commands to give next."""

import argparse
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from dragon_exp.cli.options import PROGRAM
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
    rows = [[heading, "status", "step", "last val/loss", "best val/loss"]]
    for each in outcomes:
        losses = (
            "-" if each[key] is None else f"{each[key]:.4f}" for key in ("last_loss", "best_loss")
        )
        rows.append([each["name"], each["status"], str(each["step"]), *losses])
    if any(each["solved"] is not None for each in outcomes):  # GDPO's loss is not a warm-up's
        shares = ("-" if each["solved"] is None else f"{each['solved']:.1%}" for each in outcomes)
        rows = [[*row, share] for row, share in zip(rows, ["val/solved", *shares], strict=True)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [""]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for width, cell in zip(widths, row, strict=True)]
        lines.append(
            "  ".join(
                cell + gap if at < 2 else gap + cell
                for at, (cell, gap) in enumerate(zip(row, gaps, strict=True))
            )
        )
    log.info("\n".join([*lines, ""]))
