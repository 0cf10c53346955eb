"""The shared tests of stored runs, on one with a tokenizer and a partly used batch of rollouts."""

import shutil
from pathlib import Path

import pytest

from tests.test_stored import (  # noqa: F401 (pytest runs them here, with the fixture below)
    test_a_stored_run_and_its_export_give_the_same_loss_and_text,
    test_a_stored_run_continues_to_its_releases_result,
)

STORED = Path(__file__).parent / "stored" / "0.1"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy", symlinks=True))
    return "run"
