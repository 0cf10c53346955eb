import json
import os
import sys
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

from dragon_exp import startup_gc
from dragon_exp.cli import main

startup_gc.starting()
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1"}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and tests run side by side
if sys.platform == "linux":
    # Ranks outnumber the cores, and their messages are quicker when a wake-up preempts nobody.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
pytest.register_assert_rewrite("tests.support")

from tests.support import Lab, write_corpora  # noqa: E402 (torch reads the variable as it loads)

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    startup_gc.started()


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    write_corpora(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    import torch

    from dragon_exp.launch import local_ranks

    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    if sys.platform == "linux" and not torch.cuda.is_available():
        # Saves each DeepSpeed case the import, which also fixes its accelerator.
        os.environ["DS_ACCELERATOR"] = "cpu"
        local_ranks.PRELOAD.append("dragon_exp.parallel.deepspeed.preload")


@pytest.fixture
def command(capsys):
    """Run a command with --json, and return its report."""

    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def lab(tmp_path, corpora):
    return Lab(tmp_path, corpora)


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory, corpora):
    """For runs that several tests compare with."""
    return Lab(tmp_path_factory.mktemp("shared"), corpora)
