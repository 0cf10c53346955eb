"""Each seed is computed from its purpose and step, so no generator's state needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """63 bits that depend on every part, in any process and on any version of Python."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def seed_generators(seed: int) -> None:
    """Seed the global generators, which users' code may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Leave the generators that `seed_generators` seeds as the caller had them."""
    python, numpy = random.getstate(), np.random.get_state()
    kind, devices = "cuda", [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    if torch.backends.mps.is_available():
        kind, devices = "mps", [0]
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
