import json
import shutil

import pytest

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.launch.check_config import check_config
from dragon_exp.runs.folder import RunFolder, to_yaml


@pytest.fixture
def compare(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["compare", *map(str, words)]) == 0
        out, err = capsys.readouterr()
        return (json.loads(out) if "--json" in words else out), err

    return run


@pytest.fixture
def copy(lab, shared_lab):
    """A finished run's records under another name, config, final loss and data."""

    def make(name, *overrides, loss=2.0, fingerprint=None):
        folder = RunFolder(lab.folder / name)
        skipped = shutil.ignore_patterns("checkpoints")
        shutil.copytree(shared_lab.reference().path, folder.path, ignore=skipped)
        config = check_config(dragon_exp.compose(lab.overrides(*overrides)))
        config.schedule.total_steps = config.trainer.max_steps
        spec = folder.spec()
        spec["data"]["fingerprint"] = fingerprint or spec["data"]["fingerprint"]
        folder.write_config(config, spec)
        assert folder.config_file.read_text() == to_yaml(config)
        folder.update_summary(last=folder.summary()["last"] | {"val/loss": loss})
        return folder

    return make
