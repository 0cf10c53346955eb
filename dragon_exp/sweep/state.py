"""sweep.json: which folder each job of a sweep has. A job is identified by its config."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from dragon_exp.config.parse import parse, to_dict
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import all_keys, data_keys, differences, result_keys
from dragon_exp.runs.folder import RunFolder

SWEEP_FORMAT = 1


class SweepState:
    def __init__(self, folder: RunFolder) -> None:
        stored = folder.read_state("sweep", SWEEP_FORMAT)
        self.folder = folder
        self.jobs = {name: parse(raw) for name, raw in stored.get("jobs", {}).items()}
        # Execution keys tell jobs apart only once they are swept, so that a sweep may be
        # continued on another layout.
        self._swept: set[str] = set(stored.get("swept", ()))
        self._sources: dict[str, str] = stored.get("sources", {})

    def resolve_source(self, key: str, given: str) -> str:
        """The path that `given` led to at first. Each job moves the link `outputs/latest`."""
        path = user_path(given, key).resolve()
        if given not in self._sources or not path.is_relative_to(self.folder.path):
            self._sources[given] = str(path)
        return self._sources[given]

    def assign_folders(
        self, jobs: Sequence[tuple[str, Config]], swept: Collection[str]
    ) -> list[str]:
        """The folder of each (name, config): the one that the config had before, or a new one."""
        keys = [all_keys(config) for _, config in jobs]
        varied = (key for each in keys for key in differences(keys[0], each))
        self._swept = {*self._swept, *swept, *varied}
        known = {name: self._identity(config) for name, config in self.jobs.items()}
        names = []
        for wanted, config in jobs:
            identity = self._identity(config)
            name = next((name for name in known if known[name] == identity), None)
            if name is None:
                name = self._unused(wanted)
                self.jobs[name], known[name] = config, identity
            names.append(name)
        return names

    def write(self) -> None:
        jobs = {name: to_dict(config) for name, config in self.jobs.items()}
        state = {"swept": sorted(self._swept), "sources": self._sources, "jobs": jobs}
        self.folder.write_state("sweep", SWEEP_FORMAT, state)

    def _identity(self, config: Config) -> dict[str, Any]:
        keys = all_keys(config)
        swept = {k: v for k, v in keys.items() if {k, k.partition(".")[0]} & self._swept}
        identity = swept | result_keys(config) | data_keys(config)
        return {key: value for key, value in identity.items() if value is not None}

    def _unused(self, wanted: str) -> str:
        taken = {name.casefold() for name in self.jobs}  # some disks ignore case
        name, version = wanted, 1
        while name.casefold() in taken or (self.folder.path / name).exists():
            version += 1
            name = f"{wanted},v{version}"
        return name


def as_job_of(config: Config, parent: RunFolder, name: str) -> Config:
    """A copy that runs in a subfolder of a sweep or a bundle, and in its W&B group."""
    config = copy.deepcopy(config)
    config.run.name, config.run.dir = name, str(parent.path / name)
    config.logger.join_group(parent.path.name)
    return config
