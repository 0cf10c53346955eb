"""Compile kernels side by side before they are needed, and not one by one at their first use."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_requests: ContextVar[list[Any] | None] = ContextVar("requests", default=None)


@contextmanager
def only_compiling(device: torch.device) -> Iterator[None]:
    """Inside, this thread's kernels are compiled and not run. Their results are garbage."""
    import triton

    def load(request: Any) -> None:
        kernel = request.result() if isinstance(request, triton.FutureKernel) else request
        with torch.cuda.device(device):
            kernel[1, 1, 1]  # builds its launcher, which takes a C compiler half a second

    requests: list[Any] = []
    with ThreadPoolExecutor(thread_name_prefix="triton") as pool:
        token = _requests.set(requests)
        try:
            # Autograd would run a backward pass in a thread of its own.
            with triton.AsyncCompileMode(pool), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _requests.reset(token)
        list(pool.map(load, set(requests)))


def launcher(kernel: Any, grid: tuple[int, ...]) -> Callable[..., object]:
    """`kernel[grid]`, or under `only_compiling` a function that asks for its compilation."""
    if (requests := _requests.get()) is None:
        return kernel[grid]
    return lambda *args, **options: requests.append(kernel.warmup(*args, grid=grid, **options))
