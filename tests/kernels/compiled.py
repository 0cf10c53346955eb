"""Compile the Triton kernels for a GPU that is not there, and print what each would take.

    python -m tests.kernels.compiled 90

The argument is the GPU's compute capability. It fails if a kernel overflows shared memory,
or spills many registers.
"""

import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from dragon_exp.kernels import chunks
from dragon_exp.kernels.recent import new_recent
from dragon_exp.kernels.triton import gpu, steps, tiles
from tests.kernels import token_loop
from tests.kernels.test_kernel_names import KERNELS

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227}  # the most that one program can have
MOST_SPILLED = 1024  # bytes a thread, on Hopper


class Driver:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def usage(kernel):
    """A thread's registers, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return re.search(
            r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)
        ).groups()


def launch_every_kernel():
    """At the paper's width, in bf16. Other sizes that are multiples of 16 give the same code."""
    both = token_loop.Case(rows=2, length=512, width=256, heads=4, n=256, parts=0)
    stock = both._replace(decay="none", shifted=0)
    for case in (
        stock,
        stock._replace(width=512),
        both,
        both._replace(delta=True),
        both._replace(parts=2, levels=127, coded=True),
    ):
        token_loop.found(case, True, "cpu", autocast=torch.bfloat16)
    token = both._replace(length=1, p=0, parts=2)
    for case in (stock._replace(length=1, p=0, parts=1), token, token._replace(width=768)):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            leaves = token_loop.leaves_of(case, dtype=torch.float32)
            v, operands, state = token_loop.arguments(case, leaves, True)
            waiting = new_recent(state[0], torch.tensor([0]), 32, torch.bfloat16)
            for recent in (None, waiting):
                chunks.neurons(v, operands._replace(recent=recent), state, fused=True)
    v = torch.zeros(16, 256)
    steps.residual_backward(steps.residual(v, v), v, v)
    logits = torch.zeros(2, 50304, dtype=torch.bfloat16)
    steps.cross_entropy_(logits, torch.arange(2), 50257, True)


def compile_instead(compiled, name, grid, like, *args, **options):
    kernel = steps._load(name).warmup(*args, grid=grid, **options)
    compiled[kernel.hash] = name, kernel


if __name__ == "__main__":
    capability, compiled = int(sys.argv[1]), {}
    triton.runtime.driver.set_active(Driver(capability))
    gpu._properties = lambda _: gpu.Gpu(capability // 10, gpu.H100.processors)
    tiles.SMALL_ELEMENTS = 0
    steps._launch = partial(compile_instead, compiled)
    launch_every_kernel()
    for name, kernel in compiled.values():
        (registers, spilled), shared = usage(kernel), kernel.metadata.shared / 1024
        print(
            f"{name:28}{registers:>4} registers{spilled:>5} bytes spilled{shared:5.0f} KiB shared"
        )
        assert shared <= SHARED_KIB[capability], name
        assert capability != 90 or int(spilled) <= MOST_SPILLED, name
    assert {name for name, _ in compiled.values()} == KERNELS
