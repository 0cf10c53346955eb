"""The two errors that the command line prints without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad config or input. The message names the key or file, and the fix. Exit code 2."""


class RunError(RuntimeError):
    """A run that started and failed. Exit code 1."""


def suggest(word: str, options: Iterable[str]) -> str:
    """' Did you mean X?' for the option nearest to `word`, or '' if none is near."""
    near = difflib.get_close_matches(word, list(options), n=1)
    return f" Did you mean {near[0]}?" if near else ""
