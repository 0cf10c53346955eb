"""The GPU that the kernels are for: a real one, or one that `plan` assumes."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    capability: int  # the major version
    processors: int  # streaming multiprocessors


H100 = Gpu(9, 132)
_assumed: list[Gpu] = []


@contextmanager
def assuming(gpu: Gpu) -> Iterator[None]:
    """Make `fused` allocate as it would on `gpu`, but launch nothing and not import Triton."""
    _assumed.append(gpu)
    try:
        yield
    finally:
        _assumed.pop()


def is_assumed() -> bool:
    return len(_assumed) > 0


def gpu_of(device: torch.device) -> Gpu:
    return _assumed[-1] if _assumed else _properties(device)


@functools.cache
def _properties(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.major, properties.multi_processor_count)
