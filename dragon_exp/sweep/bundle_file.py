"""A bundle's file: a name, and stages of overrides that may start from each other's weights."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from dragon_exp.config.compose import SWEEPS, key_of
from dragon_exp.config.paths import user_path
from dragon_exp.config.tags import flattened
from dragon_exp.config.yaml_files import refuse_repeated_keys, yaml_errors_explained, yaml_text
from dragon_exp.errors import UsageError, errors_prefixed, suggest
from dragon_exp.sweep.axes import FOLDER_KEYS

FILE_FORMAT = 1


@dataclass(frozen=True)
class BundleStage:
    name: str
    init_from: str | None  # an earlier stage
    overrides: list[str]


@dataclass(frozen=True)
class Bundle:
    name: str
    overrides: list[str]  # for every stage
    stages: list[BundleStage]


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, as on a command line, so the schema interprets `1.10` or `no`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        refuse_repeated_keys(node)
        return super().construct_mapping(node, deep)


def read_bundle(name: str) -> Bundle:
    """`name` is a file, or the name of a ready bundle."""
    file = user_path(name)
    if not file.is_file() and (SWEEPS / f"{name}.yaml").is_file():
        file = SWEEPS / f"{name}.yaml"
    text = yaml_text(file)
    with yaml_errors_explained(file):
        raw = yaml.load(text, _TextLoader)
    with errors_prefixed(name):
        return _bundle(raw, file.stem)


def _bundle(raw: Any, default_name: str) -> Bundle:
    if isinstance(raw, dict) and raw.keys() & {"defaults", "hydra"}:
        raise UsageError("this is a sweep or a config, not a bundle. Name it with -m -cn, or -cn.")
    _check_keys(raw, ["name", "stages", "overrides", "bundle_format"], "a bundle")
    if raw.get("bundle_format", str(FILE_FORMAT)) != str(FILE_FORMAT):
        raise UsageError(
            f"bundle_format is {raw['bundle_format']}, and this dragon_exp reads {FILE_FORMAT}. "
            "Upgrade dragon_exp."
        )
    if not raw.get("stages") or not isinstance(raw["stages"], list):
        raise UsageError("stages must be a list, each entry with a name and overrides.")
    stages: list[BundleStage] = []
    for entry in raw["stages"]:
        stages.append(_stage(entry, [stage.name for stage in stages]))
    return Bundle(_name(raw.get("name", default_name)), _overrides(raw.get("overrides")), stages)


def _stage(raw: Any, earlier: Sequence[str]) -> BundleStage:
    _check_keys(raw, ["name", "init_from", "overrides"], "a stage")
    name, overrides = _name(raw.get("name")), _overrides(raw.get("overrides"))
    source = None if raw.get("init_from") in ("", "null", "~") else raw.get("init_from")
    if name.casefold() in map(str.casefold, earlier):
        raise UsageError(f"two stages are named {name}. Rename one.")
    if source is not None and source not in earlier:
        raise UsageError(
            f"stage {name} has init_from: {source}, which is not an earlier stage."
            f"{suggest(str(source), earlier)} For other weights, override run.init_from."
        )
    for key in map(key_of, overrides):
        if key in FOLDER_KEYS:
            raise UsageError(f"stage {name} sets {key}, but its name is its folder. Remove it.")
        if key == "run.init_from" and source:
            raise UsageError(f"stage {name} has both init_from and run.init_from. Remove one.")
    return BundleStage(name, source, overrides)


def _check_keys(raw: Any, known: Sequence[str], what: str) -> None:
    if not isinstance(raw, dict):
        raise UsageError(f"{what} must be a mapping of {', '.join(known)}.")
    for key in raw:
        if key not in known:
            hint = suggest(key, known) or f" Its keys: {', '.join(known)}."
            raise UsageError(f"{what} has no key {key}.{hint}")


def _name(raw: Any) -> str:
    if not isinstance(raw, str) or not re.fullmatch(r"\w[^/\\:=\0]{0,99}", raw) or raw == "latest":
        raise UsageError(
            f"name: {raw or ''} cannot name a folder. Give the bundle and each stage a name that "
            "starts with a letter or a digit, without / \\ : or =."
        )
    return raw


def _overrides(raw: Any) -> list[str]:
    """A list of KEY=VALUE, or a mapping."""
    if isinstance(raw, dict):
        return list(_as_overrides(raw))
    if raw and not isinstance(raw, list):
        raise UsageError("overrides must be a list of KEY=VALUE, or a mapping of KEY: VALUE.")
    found: list[str] = []
    for entry in raw or []:
        if isinstance(entry, dict) and not any("=" in key for key in entry):
            found += _as_overrides(entry)
        elif isinstance(entry, str):
            found.append(entry)
        else:
            raise UsageError(f"YAML reads an override as {entry}. Put it in quotes.")
    return found


def _as_overrides(raw: dict[str, Any]) -> Iterator[str]:
    for key, value in flattened(raw).items():
        text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else value
        yield f"{key}={text}"
