"""The package as a user gets it: built as a wheel, and installed outside the checkout.

A test file gets the `site` fixture with `pytest_plugins = ["tests.installed"]`.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


class Site:
    """The folder that the wheel is installed in. Its dependencies are this environment's."""

    def __init__(self, path):
        self.path = path

    def python(self, cwd, *words, env=None, **options):
        """What Python prints, with the installed package in place of the checkout's."""
        done = subprocess.run(
            [sys.executable, *map(str, words)],
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": str(self.path)} | (env or {}),
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source, site = folder / "source", Site(folder / "site")
    for name in ("dragon_exp", "conf", "sweeps"):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    site.python(folder, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source)
    wheel = next(folder.glob("*.whl"))
    site.python(folder, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site.path, wheel)
    found = site.python(folder, "-c", "import dragon_exp; print(dragon_exp.__file__)")
    assert found.startswith(str(site.path))
    return site
