"""Sweeps and bundles through the command line, in this process."""

import shlex
from pathlib import Path

from dragon_exp.cli import main
from tests.support import Run


def sweep(lab, *more, flags=()):
    """The exit code. The sweep's folder is `sweep`."""
    return main(["-m", *flags, *lab.overrides(*more, name="sweep")])


def jobs_in(folder):
    paths = sorted(Path(folder).iterdir())
    return {path.name: Run(path) for path in paths if path.is_dir() and path.name[0] != "."}


def statuses(folder):
    return {name: run.summary["status"] for name, run in jobs_in(folder).items()}


def launches(run):
    """How often training was started in a run's folder."""
    return (run.path / "train.log").read_text().count(" Layout ")


def next_commands(output):
    """The arguments of the commands that the program suggests."""
    return [shlex.split(line)[3:] for line in output.rpartition("Next:\n")[2].splitlines()]
