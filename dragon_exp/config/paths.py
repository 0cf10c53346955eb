"""Paths as users type them."""

import os
from collections.abc import Container
from pathlib import Path

from dragon_exp.errors import UsageError


def user_path(given: str | os.PathLike[str], key: str = "") -> Path:
    """The path with `~` expanded. It need not exist, but the system must be able to look for it."""
    text = os.fspath(given)
    named = f"{key}={text:.200}" if key else f"{text:.200}"
    try:
        path = Path(text).expanduser()
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except RuntimeError:
        raise UsageError(
            f"{named} starts in the home folder of an unknown user. Correct it, or put ./ before "
            "a name that starts with ~."
        ) from None
    except (OSError, ValueError) as error:  # too long, a loop of links, no permission, a NUL
        reason = getattr(error, "strerror", error)
        raise UsageError(f"Cannot use {named}: {reason}. Give another path.") from None
    return path


def absolute(path: str | None) -> str | None:
    return path and str(user_path(path).absolute())


def absolute_if_local(name: str, built_in: Container[str] = ()) -> str:
    """Make `name` absolute if it is a local path. Leave a built-in or huggingface.co name alone."""
    path = user_path(name)
    return str(path.absolute()) if name not in built_in and path.exists() else name
