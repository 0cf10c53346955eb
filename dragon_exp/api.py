"""The functions of the Python API. None imports torch before its input is checked."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from dragon_exp.config.compose import Sources
from dragon_exp.config.paths import user_path
from dragon_exp.launch.check_config import check_config
from dragon_exp.launch.compose_config import compose_config
from dragon_exp.launch.run import launch
from dragon_exp.runs.job import Result
from dragon_exp.runs.stored import find_stored

if TYPE_CHECKING:
    from dragon_exp.inference.trained import Trained


def compose(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> DictConfig:
    """The checked config for overrides as on the command line. It may be edited before `train`."""
    if isinstance(overrides, str):
        raise TypeError('compose takes a list of overrides, such as ["optimizer=muon"].')
    sources = Sources(None if config_dir is None else str(user_path(config_dir, "config_dir")))
    config = compose_config(overrides, sources, trust_code)
    check_config(config)
    return config


def train(config: Mapping[Any, Any]) -> Result:
    """Run a config. Bad input raises `UsageError`, and a failed run `RunError`."""
    return launch(config)


def load(
    run: str | os.PathLike[str] | Result, *, device: str = "cpu", trust_code: bool = False
) -> "Trained":
    """Open a run folder's newest checkpoint, a checkpoint or an exported file."""
    stored = find_stored(run.dir if isinstance(run, Result) else Path(run))
    from dragon_exp.inference.trained import open_trained

    return open_trained(stored, device, trust_code)
