"""Report, release, limit and measure a device's memory."""

import bisect
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import torch

from dragon_exp.hardware.devices import this_machine, wait_for

MIB = 2**20


class MemoryUsage(NamedTuple):
    """In MiB. On a CPU, torch keeps no count, so the first two are the whole process's."""

    allocated_mb: float  # in tensors
    reserved_mb: float  # those, and what torch keeps for later ones
    free_mb: float  # what no process has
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
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    return memory_usage(device)


@contextmanager
def limited(device: torch.device, limit_mb: float | None) -> Iterator[None]:
    """Make torch run out of memory where it would reserve more of a CUDA GPU than this."""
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
    """Only CUDA's allocator has a class for it. The others, and cuBLAS, have only their words."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    is_said = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


class MemoryMeter:
    """The memory that work takes, with what earlier work under this meter has left, in MiB."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.held = self.peak = 0.0  # in tensors: after the last work, and the most during it
        self.reserved = 0.0  # the most during it, with what a GPU's allocator added
        self._blocks: list[tuple[int, int]] = []  # a CPU's addresses and sizes, in order

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with self._counting() if self.device.type == "cpu" else self._asking():
            yield

    @contextmanager
    def _asking(self) -> Iterator[None]:
        device, is_cuda = self.device, self.device.type == "cuda"
        release_memory(device)
        if is_cuda:
            torch.cuda.reset_peak_memory_stats(device)
        yield
        # MPS records no peak, but its cache has kept all that the work took.
        self.held, self.peak = memory_usage(device)[:2]
        self.reserved = self.peak
        if is_cuda:
            self.peak = torch.cuda.max_memory_allocated(device) / MIB
            self.reserved = torch.cuda.max_memory_reserved(device) / MIB

    @contextmanager
    def _counting(self) -> Iterator[None]:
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
            self._note(event.extra_fields.ptr, max(event.extra_fields.alloc_size, 0))
        self.reserved = self.peak

    def _note(self, start: int, size: int) -> None:
        """A new block or, with no size, a freed one.

        A block that one of gloo's threads frees goes unreported, until another takes its place.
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
