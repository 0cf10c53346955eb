"""The Triton kernels without a GPU: their values in Triton's interpreter, and that they compile.

Triton reads TRITON_INTERPRET as it is imported, so each check is a process of its own.
"""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
slow = pytest.mark.slow


def run(module, argument, **env):
    command = [sys.executable, "-m", f"tests.kernels.{module}", argument]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    "checks", ["quick", pytest.param("hopper", marks=slow), pytest.param("others", marks=slow)]
)
def test_interpreted_kernels_match_the_token_loop(checks):
    run("interpreted", checks, TRITON_INTERPRET="1")


@slow
@pytest.mark.parametrize("capability", ["86", "90"])
def test_kernels_compile_and_fit_in_shared_memory(capability, tmp_path):
    run("compiled", capability, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
