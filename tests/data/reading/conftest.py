import logging

import pytest

from dragon_exp.runs.console import log


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """For data.dataset=FOLDER. The hub is never asked."""
    import datasets
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "their cache")


@pytest.fixture
def said():
    """The messages that the user sees."""
    messages, handler, level = [], logging.Handler(logging.INFO), log.level
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    yield messages
    log.setLevel(level)
    log.removeHandler(handler)
