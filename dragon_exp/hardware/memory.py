"""Report, release, limit and measure a device's memory."""

import bisect
import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import psutil
import torch

from dragon_exp.hardware.devices import reset_peak_memory, this_machine, wait_for
from dragon_exp.hardware.heap import return_freed_memory

MIB = 2**20


class MemoryUsage(NamedTuple):
    """In MiB. On a CPU, torch keeps no count, so the first two are the whole process's."""

    allocated_mb: float  # in tensors
    reserved_mb: float  # in tensors, and in torch's cache
    free_mb: float  # not used by any process
    total_mb: float


def memory_usage(device: torch.device | str | None = None) -> MemoryUsage:
    """How full a device is now. The default is the machine's accelerator."""
    device = torch.device(device or this_machine().accelerator)
    if device.type == "cuda":
        held = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        sizes = (*held, *torch.cuda.mem_get_info(device))
    elif device.type == "mps":
        reserved, total = torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory()
        sizes = (torch.mps.current_allocated_memory(), reserved, total - reserved, total)
    else:
        resident, system = psutil.Process().memory_info().rss, psutil.virtual_memory()
        sizes = (resident, resident, system.available, system.total)
    return MemoryUsage(*(size / MIB for size in sizes))


def release_memory(device: torch.device | str | None = None) -> MemoryUsage:
    """Free the tensors that nothing refers to, hand back torch's cache, and report what is left."""
    device = torch.device(device or this_machine().accelerator)
    gc.collect()
    wait_for(device)
    if device.type == "cpu":
        return_freed_memory()
    else:
        torch.get_device_module(device).empty_cache()
    return memory_usage(device)


@contextmanager
def limited(device: torch.device, limit_mb: float | None) -> Iterator[None]:
    """Make torch raise out-of-memory when it would reserve over `limit_mb` of a CUDA GPU."""
    if device.type != "cuda" or limit_mb is None:
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    fraction = limit_mb / release_memory(device).total_mb
    torch.cuda.set_per_process_memory_fraction(min(fraction, before), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator raises a special class. Other errors are known by their message."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    in_message = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return in_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


class MemoryMeter:
    """Measures the memory of a block of code, in MiB, including what earlier blocks left."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.held = self.peak = 0.0  # in tensors: after the last block, and at its peak
        self.reserved = 0.0  # the peak, including the cache of a GPU's allocator
        self._blocks: list[tuple[int, int]] = []  # live CPU allocations: (address, size), sorted

    def measuring(self) -> AbstractContextManager[None]:
        return self._from_profiler() if self.device.type == "cpu" else self._from_allocator()

    @contextmanager
    def _from_allocator(self) -> Iterator[None]:
        device = self.device
        release_memory(device)
        reset_peak_memory(device)
        yield
        # MPS records no peak, but its cache has kept all that the work took.
        self.held, self.peak = memory_usage(device)[:2]
        self.reserved = self.peak
        if device.type == "cuda":
            self.peak = torch.cuda.max_memory_allocated(device) / MIB
            self.reserved = torch.cuda.max_memory_reserved(device) / MIB

    @contextmanager
    def _from_profiler(self) -> Iterator[None]:
        """The CPU's allocator reports only to the profiler, which sees inside operators too."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            # Private, but a record of every operator would take time and memory for nothing.
            torch.autograd._enable_record_function(False)
            try:
                yield
            finally:
                torch.autograd._enable_record_function(True)
        assert profile.kineto_results is not None
        events = _allocations(profile.kineto_results.experimental_event_tree())
        self.peak = self.held
        for event in sorted(events, key=lambda event: event.start_time_ns):
            self._record(event.extra_fields.ptr, max(event.extra_fields.alloc_size, 0))
        self.reserved = self.peak

    def _record(self, start: int, size: int) -> None:
        """Record an allocation, or a free if `size` is 0.

        The profiler misses frees on gloo's threads, so a new block also frees any that it overlaps.
        """
        blocks = self._blocks
        first, end = (bisect.bisect_left(blocks, (at, 0)) for at in (start, start + max(size, 1)))
        if first and sum(blocks[first - 1]) > start:
            first -= 1
        self.held += (size - sum(size for _, size in blocks[first:end])) / MIB
        self.peak = max(self.peak, self.held)
        blocks[first:end] = [(start, size)] if size else []


def _allocations(events: list[Any]) -> Iterator[Any]:
    for event in events:
        if event.name == "[memory]":
            yield event
        yield from _allocations(event.children)
