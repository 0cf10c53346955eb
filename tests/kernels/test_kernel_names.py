"""`triton/steps.py` names its kernels by string, so a wrong name would fail only on a GPU."""

import inspect
import re

import pytest

from dragon_exp.kernels.triton import steps

KERNELS = set(re.findall(r'"(\w+\.\w+)"', inspect.getsource(steps))) - {"access.tiled"}


def test_every_kernel_name_resolves():
    triton = pytest.importorskip("triton")
    assert callable(steps._load("access.tiled"))
    for name in KERNELS:
        assert isinstance(steps._load(name), triton.KernelInterface), name
