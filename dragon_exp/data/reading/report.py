"""What reading tells the user: how far it is, and what it has replaced or left out."""

import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich import progress
from rich.console import Console

from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log

LINE_SECONDS = 30  # between two lines of progress, where there is no terminal to draw a bar on
_is_repeat = ContextVar("is_repeat", default=False)


class Report:
    """Counts what happens while one corpus is read."""

    def __init__(self) -> None:
        self.bytes_read = 0  # of the files as they are stored, for progress
        self.characters = 0
        self.counts = Counter[str]()
        self.first: dict[str, str] = {}

    def count(self, what: str, where: str, times: int = 1) -> None:
        self.counts[what] += times
        self.first.setdefault(what, where)

    def notes(self) -> list[str]:
        return [f"{what}: {n:,}, first in {self.first[what]}." for what, n in self.counts.items()]


def say(message: str, level: int = logging.WARNING) -> None:
    """Log a message about the data. Inside `repeating`, it goes only to the log file."""
    log.log(logging.DEBUG if _is_repeat.get() else level, message)


@contextmanager
def repeating() -> Iterator[None]:
    """For data that one command opens twice, so that its messages are shown once."""
    token = _is_repeat.set(True)
    try:
        yield
    finally:
        _is_repeat.reset(token)


@contextmanager
def showing_progress(report: Report, size: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the tokens written so far. `size` is the bytes to read."""
    console = Console(stderr=True)
    bar = progress.Progress(
        "Tokenizing",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        "{task.fields[tokens]:,} tokens",
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
    )
    task, said_at = bar.add_task("", total=size, tokens=0), time.monotonic()
    has_bar = console.is_terminal and not log.disabled

    def update(tokens: int) -> None:
        nonlocal said_at
        bar.update(task, completed=report.bytes_read, tokens=tokens)
        if not has_bar and time.monotonic() - said_at >= LINE_SECONDS:
            share = f"{report.bytes_read / size:.0%}, " if size else ""
            log.info(f"Tokenizing: {share}{tokens:,} tokens")
            said_at = time.monotonic()

    if has_bar:
        with bar:
            yield update
    else:
        yield update


@contextmanager
def advising_no_keys(encoding_advice: str) -> Iterator[None]:
    """For a file that is not a run's data: drop the readers' advice on keys of `data`."""
    try:
        yield
    except UsageError as error:
        problem, *advice = re.split(r"(?<=\.) (?=[A-Z])", str(error))
        kept = [each for each in advice if "data." not in each]
        kept += [encoding_advice] * ("data.encoding" in str(error))
        raise UsageError(" ".join([problem, *kept])) from None
