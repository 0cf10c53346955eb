"""Slow the garbage collector during start-up. Only for our own processes, never a caller's.

Importing torch and Lightning makes a million objects that never die. Searching them for cycles
takes a third of the import, and half a second at each full collection and at exit.
"""

import atexit
import gc

_usual: list[tuple[int, int, int]] = []


def starting() -> None:
    """Collect rarely, until `started`."""
    _usual[:] = _usual or [gc.get_threshold()]
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def is_starting() -> bool:
    """Whether this process is our own, and has not begun its work."""
    return bool(_usual)


def started() -> None:
    """Undo `starting`, if it was called, and exempt all existing objects from collection."""
    if _usual:
        gc.freeze()
        gc.set_threshold(*_usual.pop())
