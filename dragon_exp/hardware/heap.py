"""The C library's heap, from which a CPU's tensors come."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters, from malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse up to 1 GiB that tensors leave, as torch does on a GPU.

    Otherwise each step hands its activations back to the system and faults their pages in again,
    which takes a fifth of a small Dragon's step. Blocks over 32 MiB are still handed back.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**30)
