"""Make a run's config.yaml safe to compose, since the run may be someone else's.

It may not read the environment, choose where files are written, or include other configs.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from dragon_exp.config.compose import Sources, escaped, key_of, primary_config, unescaped
from dragon_exp.config.hydra_errors import explained
from dragon_exp.config.parse import parse
from dragon_exp.config.sections import RunConfig
from dragon_exp.config.tags import flattened
from dragon_exp.config.yaml_files import read_yaml
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder


def with_stored_config(sources: Sources, overrides: Sequence[str], trust_code: bool) -> Sources:
    """If the primary config is a run's, return sources that hold a safe copy of it."""
    folder, name = primary_config(sources)
    file = folder / f"{name}.yaml"
    if not file.is_file() or (file.name != "config.yaml" and sources.config_path is None):
        return sources
    with explained():
        node: Any = OmegaConf.to_container(OmegaConf.create(read_yaml(file)))
    run = RunFolder(file.parent.resolve())
    if not _belongs_to_run(run, file, node):
        return sources
    if composes := node.keys() & {"defaults", "hydra"}:
        if trust_code:
            return sources
        raise _untrusted(file, f"has a `{min(composes)}` section, which may run code")
    for key, value in {} if trust_code else flattened(node).items():
        if escaped(unescaped(value)) != value:
            raise _untrusted(file, f"has ${{...}} in {key}, which may read the environment")

    if file.name == "config.yaml" and "run" not in node:  # `run` is the last section
        raise UsageError(f"The stored config {file} is empty or cut short. Restore it.")
    dropped = ["data.cache_dir"]
    if file.name == "config.yaml" and _relocate(node, run):
        dropped.append("logger.entity")
    given = set(map(key_of, overrides))
    for key in dropped:
        section, _, field = key.partition(".")
        holder = node.get(section)
        if isinstance(holder, dict) and holder.get(field) and "_target_" not in holder:
            if not given & {key, section}:
                log.warning(f"Not using the stored {key}={holder[field]}. Give it to keep it.")
            holder[field] = None
    return Sources(sources.config_dir, stored=node)


def _belongs_to_run(run: RunFolder, file: Path, node: dict[str, Any]) -> bool:
    """Whether a run's files are beside the config, or it has a resolved run.name and run.root."""
    files = (run.spec_file, run.summary_file, run.metrics_file, *run.checkpoints.glob("step-*"))
    keys = flattened(node)
    is_resolved = keys.get("run.name") and Path(str(keys.get("run.root"))).is_absolute()
    is_complete = file.name == "config.yaml" and "defaults" not in node
    return any(each.exists() for each in files) or bool(is_complete and is_resolved)


def _untrusted(file: Path, problem: str) -> UsageError:
    return UsageError(f"The stored config {file} {problem}. If you trust it, pass --trust-code.")


def _relocate(node: dict[str, Any], folder: RunFolder) -> bool:
    """Point run.root, run.name and run.dir at `folder`. Returns whether the run has moved."""
    stored = node["run"]
    if isinstance(stored, dict):
        stored = {key: stored[key] for key in ("root", "name", "dir") if key in stored}
    run, here = parse({"run": unescaped(stored)}).run, folder.path
    before = Path(run.dir or Path(run.root, run.name or ""))
    if has_moved := os.path.realpath(before) != str(here):
        log.warning(f"This run has moved from {before} to {here}. The old place is left alone.")
    if has_moved or not here.is_relative_to(os.path.realpath(run.root)):
        run.root = str(here.parent) if run.dir is None else RunConfig().root
    name = Path(run.name or "/")
    if (has_moved and run.dir is None) or name.is_absolute() or ".." in name.parts:
        run.name = here.name
    if run.dir is not None or os.path.realpath(Path(run.root, run.name or "")) != str(here):
        run.dir = str(here)
    node["run"] = node["run"] | escaped({"root": run.root, "name": run.name, "dir": run.dir})
    return has_moved
