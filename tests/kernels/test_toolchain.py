"""`auto` goes on without Triton where it cannot build, and `fused` says what it lacks."""

import shutil
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from dragon_exp import UsageError
from dragon_exp.kernels import executors
from dragon_exp.kernels.executors import choose_executor
from dragon_exp.kernels.triton import toolchain
from dragon_exp.runs.console import silenced
from tests.support import Run, needs_gpu

CUDA = torch.device("cuda")


@pytest.fixture
def triton(monkeypatch, tmp_path):
    """A GPU and a Triton are stand-ins. The compiler and the disk are real."""
    module = SimpleNamespace(knobs=Mock(cache=Mock(dir=str(tmp_path / "cache"))), runtime=Mock())
    monkeypatch.setitem(sys.modules, "triton", module)
    monkeypatch.setattr(executors, "_can_fuse", lambda device: True)
    monkeypatch.setattr(executors, "_TRITON_WORKS", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CC", shutil.which("true"))
    return module


def test_a_working_triton_is_used(triton, capsys, tmp_path):
    assert choose_executor("auto", CUDA) == "fused"
    assert not capsys.readouterr().err and not any((tmp_path / "cache").iterdir())


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_compiler_needs_pythons_headers(triton, monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    for text, works in (("#error\n", False), ("", True)):
        (tmp_path / "Python.h").write_text(text)
        monkeypatch.setattr("sysconfig.get_path", lambda *_: tmp_path)
        assert (toolchain.build_problem() is None) == works


@pytest.mark.parametrize(
    "fault", ["no C compiler", "cannot compile", "TRITON_CACHE_DIR", "libcuda"]
)
def test_auto_says_once_why_it_is_chunked(triton, monkeypatch, tmp_path, capsys, fault):
    if fault == "no C compiler":
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault == "cannot compile":
        monkeypatch.setenv("CC", str(tmp_path / "missing"))
    elif fault == "TRITON_CACHE_DIR":
        (tmp_path / "cache").touch()
    else:
        triton.runtime.driver.active.get_current_target.side_effect = AssertionError("libcuda")
    with silenced():  # as on ranks other than 0
        assert [choose_executor("auto", CUDA) for _ in range(2)] == ["chunked"] * 2
    (line,) = capsys.readouterr().err.splitlines()
    assert fault in line and "chunked" in line


def test_fused_is_refused_unless_cached_kernels_can_run(triton, monkeypatch):
    monkeypatch.setenv("CC", shutil.which("false"))
    target = triton.runtime.driver.active.get_current_target
    target.side_effect = RuntimeError
    with pytest.raises(UsageError, match=r"cannot compile .* model.executor=chunked"):
        choose_executor("fused", CUDA)
    target.side_effect = None
    assert choose_executor("fused", CUDA) == "fused"


@needs_gpu
@pytest.mark.parametrize("fault", ["compiler", "cache"])
def test_a_gpu_run_goes_on_where_triton_cannot_build(lab, fault):
    env = {"TRITON_CACHE_DIR": str(lab.text / "cache")}
    if fault == "compiler":
        env = {"TRITON_CACHE_DIR": str(lab.folder / "cache"), "CC": shutil.which("false")}
    process = lab.start("trainer.accelerator=cuda", env=env)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "Triton cannot build kernels" in output, output
    assert Run(lab.folder / "run").read("spec.json")["kernel"]["executor"] == "chunked"
