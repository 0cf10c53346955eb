"""Writes that a crash cannot leave half done."""

import errno
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dragon_exp.errors import UsageError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(OSError, UsageError):
    """A full or read-only disk. Unless a caller handles it, the command ends with one line."""

    def __str__(self) -> str:
        return (
            f"Cannot write {self.filename}: {self.strerror}. Make room on the disk or name "
            "another place, and give the command again."
        )


def system_reason(error: BaseException) -> str:
    """The message of the OSError that a library has wrapped in its own exception."""
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return getattr(error, "strerror", None) or str(error)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` unless the block raises."""
    temporary = path.with_name(f".{path.name:.50}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        if not temporary.is_symlink():
            sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    try:
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from None


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def update_link(link: Path, target: Path) -> None:
    """Make `link` a relative link to `target`. Do nothing on a disk that has no links."""
    with suppress(OSError), replacing(link) as temporary:
        temporary.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))
