"""Python's garbage collector during start-up, in processes that are ours alone.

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


def started() -> None:
    """Collect as usual, but never search what exists now. Without `starting` it does nothing."""
    if _usual:
        gc.freeze()
        gc.set_threshold(*_usual.pop())
