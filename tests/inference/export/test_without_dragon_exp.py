"""In a process that cannot import dragon_exp, an export gives the run's logits and greedy text."""

from contextlib import suppress

import pytest

from tests.inference.export.support import (
    CASES,
    WITHOUT_ONNX,
    as_a_stranger,
    assert_same_as_run,
    exported,
    require_webgpu,
    run_of,
)

# The others are slow tests, since an export takes seconds.
QUICK_HF, QUICK_ONNX = ["stock", "options", "own", "gpt"], ["stock"]


def onnx_jobs(lab, cases):
    runtimes = ["cpu"]
    with suppress(pytest.skip.Exception):
        require_webgpu()
        runtimes.append("webgpu")
    return {f"{case} {x}": (x, exported(lab, case, "onnx")) for case in cases for x in runtimes}


def assert_all_same(lab, folder, jobs):
    for name, found in as_a_stranger(folder, jobs).items():
        print(name)
        assert_same_as_run(found, run_of(lab, name.split()[0]))


def test_through_transformers_and_onnxruntime(export_lab, tmp_path):
    jobs = {x: ("transformers", exported(export_lab, x, "hf")) for x in QUICK_HF}
    assert_all_same(export_lab, tmp_path, jobs | onnx_jobs(export_lab, QUICK_ONNX))


@pytest.mark.slow
def test_each_mixer_and_option(export_lab, tmp_path):
    cases = [case for case in CASES | WITHOUT_ONNX if case not in QUICK_HF]
    jobs = {case: ("transformers", exported(export_lab, case, "hf")) for case in cases}
    cases = [case for case in CASES if case not in QUICK_ONNX]
    assert_all_same(export_lab, tmp_path, jobs | onnx_jobs(export_lab, cases))
