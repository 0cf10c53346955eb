"""Whether Triton works here. It compiles C at a kernel's first launch, and caches it on disk."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path


def build_problem() -> str | None:
    """Why Triton could not build a new kernel. What it has cached may still run."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # as Triton
    if compiler is None:
        return "there is no C compiler; install gcc, or set CC"
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-E", f"-I{headers}", "-x", "c", "-"]
    try:
        subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return f"{compiler} cannot compile Python.h; install Python's headers, or set CC"
    try:
        from triton import knobs

        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryDirectory(dir=knobs.cache.dir).cleanup()
    except ImportError:
        pass  # `load_problem` reports it
    except OSError as error:
        return f"its cache is not writable ({error}); set TRITON_CACHE_DIR"
    return load_problem()


def load_problem() -> str | None:
    """Why Triton could not run even a cached kernel."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # a missing libcuda is an AssertionError
        return f"its driver does not load ({type(error).__name__}: {error})"
    return None
