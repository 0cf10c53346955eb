"""Run a function as a CUDA graph. It must read and write the same tensors on each call."""

import time
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class GraphedFunction(Generic[T]):
    """Calls a function once as it is, records it on the second call, and replays from then on.

    The first call is real work and is the warm-up as well: it compiles kernels and creates state.
    Recording runs nothing, so no call has to be undone. Off CUDA every call is a plain one.
    """

    def __init__(self, device: torch.device, free_cache: bool) -> None:
        self.device, self.free_cache = device, free_cache
        self.graph: torch.cuda.CUDAGraph | None = None
        self.seconds: dict[str, float] = {}  # how long the warm-up and the capture took

    def __call__(self, function: Callable[[], T]) -> T:
        if self.device.type != "cuda":
            return function()
        if not self.seconds:
            return self._stage("warm_up", function)
        if self.graph is None:
            if self.free_cache:  # the graph gets a pool of its own, as large as the warm-up's
                torch.cuda.empty_cache()
            self._output = self._stage("capture", lambda: self._record(function))
        assert self.graph is not None
        self.graph.replay()
        return self._output

    def _record(self, function: Callable[[], T]) -> T:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a logger's, may use the device meanwhile.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            output = function()
        finally:
            graph.capture_end()
        self.graph = graph
        return output

    def _stage(self, name: str, work: Callable[[], T]) -> T:
        """Time `work` on a side stream, since the default stream cannot be recorded.

        The warm-up must use the same stream, because autograd ties its nodes to a stream.
        """
        torch.cuda.synchronize(self.device)
        start = time.perf_counter()
        with torch.cuda.stream(_side_stream(self.device)):
            output = work()
        torch.cuda.synchronize(self.device)
        self.seconds[name] = time.perf_counter() - start
        return output
