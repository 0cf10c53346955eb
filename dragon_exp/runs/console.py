"""What a run tells its user, on the terminal and in its log file."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class _Terminal(logging.Handler):
    """Looks up stdout and stderr for every line, since a progress bar and `--json` replace them."""

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        stream = sys.stderr if warns else sys.stdout
        text = printable("Warning: " * warns + record.getMessage())
        encoding = stream.encoding or "utf-8"
        with suppress(OSError):  # a closed pipe is no reason to lose a run
            print(
                text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
            )


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, logging would print a traceback for each line."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


log = logging.getLogger("dragon_exp")  # debug lines go only to the log file
log.setLevel(logging.DEBUG)
log.propagate = False
log.addHandler(_Terminal(logging.INFO))


def printable(text: str) -> str:
    """Replace control characters: a barely trained model writes many, and terminals obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.handle(record)


@contextmanager
def including(name: str) -> Iterator[None]:
    """Put the messages of a library's logger in this log, and nowhere else."""
    other, handler = logging.getLogger(name), _Forward()
    level, propagates = other.level, other.propagate
    other.setLevel(logging.INFO)
    other.propagate = False
    other.addHandler(handler)
    try:
        yield
    finally:
        other.removeHandler(handler)
        other.setLevel(level)
        other.propagate = propagates


@contextmanager
def silenced() -> Iterator[None]:
    """Turn the log off, as on the ranks that would only repeat rank 0's lines."""
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before
