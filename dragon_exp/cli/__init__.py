"""The command line: each command has one file, which only parses and prints."""

import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from dragon_exp import startup_gc
from dragon_exp.cli.options import COMMANDS
from dragon_exp.config.paths import user_path
from dragon_exp.errors import RunError, UsageError, suggest
from dragon_exp.runs.files import DISK_FULL


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        startup_gc.starting()
    arguments = [*(sys.argv[1:] if argv is None else argv)]  # here, `list` is the command's module
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    # `python -m` finds a user's modules in the current folder, and so should `dragon-exp`.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        code = _run(arguments)
        sys.stdout.flush()  # here, so that a write error is handled below and not at exit
        return code
    except (UsageError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `generate | head`
        _discard_output()
        return 0
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        what = error.filename or "the output"
        print(
            f"Error: Cannot write {what}: {error.strerror}. Make room on the disk.", file=sys.stderr
        )
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 1


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(arguments: list[str]) -> int:
    name = arguments.pop(0) if arguments and arguments[0] in (*COMMANDS, "train") else "train"
    if name == "train" and arguments and arguments[0].isalpha():
        raise UsageError(
            f"There is no command {arguments[0]}.{suggest(arguments[0], COMMANDS)} "
            "An override is KEY=VALUE; see --help."
        )
    command = importlib.import_module(f"dragon_exp.cli.{name}")
    options = command.parser().parse_intermixed_args(arguments)
    if getattr(options, "config_dir", None):  # let configs name the modules in that folder
        sys.path.append(str(user_path(options.config_dir, "--config-dir").resolve()))
    if name == "train":
        return int(command.run(options))
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        report = command.run(options)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        command.show(report)
    return int(report.get("exit_code", 0))
