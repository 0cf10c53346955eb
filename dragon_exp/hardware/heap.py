"""Tune glibc's allocator, which holds CPU tensors."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters, from malloc.h


def keep_freed_memory() -> None:
    """Make glibc keep up to 1 GiB of freed memory for reuse, as torch does on a GPU.

    Otherwise each step hands its activations back to the system and faults their pages in again,
    which takes a fifth of a small Dragon's step. Blocks over 32 MiB are still handed back.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**30)


def return_freed_memory() -> None:
    """Hand what glibc has kept back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
