"""A signal asks a run to save and stop. The handler records it; the loop acts between passes."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._first_at = 0.0

    def record(self, number: int, frame: FrameType | None = None) -> None:
        if not self.received:
            self.received, self._first_at = number, time.monotonic()
        # A second Ctrl-C kills, but not within a second: the terminal and a parent both send one.
        elif number == signal.SIGINT and frame and time.monotonic() - self._first_at > 1:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    @contextmanager
    def listening(self) -> Iterator["Signals"]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {each: signal.signal(each, self.record) for each in STOP_SIGNALS if on_main_thread}
        try:
            yield self
        finally:
            for each, handler in before.items():
                signal.signal(each, handler or signal.SIG_DFL)
