"""Hydra composition, with overrides taken as people type them."""

import copy
import logging
import re
import shlex
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf, open_dict

from dragon_exp.config.arithmetic import register_resolvers, split_outside_interpolations
from dragon_exp.config.choices import choice_classes
from dragon_exp.config.hydra_errors import explained
from dragon_exp.config.parse import alternatives, hint_of, to_dict
from dragon_exp.config.paths import user_path
from dragon_exp.config.run_length import keep_overridden_length
from dragon_exp.config.schema import Config
from dragon_exp.config.yaml_files import FileSource, read_yaml
from dragon_exp.errors import UsageError, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# conf/ is inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SWEEPS = CONF.with_name("sweeps")
PLUGINS = CONF / "hydra" / "plugins"
_PLUGIN_KEY = re.compile(r"hydra[./](sweeper|launcher)\b")


@dataclass(frozen=True)
class Sources:
    """Where configs come from, as in Hydra's flags of the same names."""

    config_dir: str | None = None  # more groups and choices, beside the built-in ones
    config_path: str | None = None  # the folder of the primary config, such as a run's
    config_name: str = "config"  # or a file's path, or the name of a ready sweep
    multirun: bool = False
    stored: Mapping[str, Any] | None = None  # a stored run's config, in place of the primary one


@cache
def group_choices() -> dict[str, list[str]]:
    """The built-in groups and their choices."""
    found: dict[str, list[str]] = {}
    for file in sorted(CONF.glob("*/*.yaml")):
        found.setdefault(file.parent.name, []).append(file.stem)
    return found


def choices_of(group: str, sources: Sources) -> list[str]:
    """A group's built-in choices and the user's own, except `custom`, which needs more keys."""
    folders = [*_user_folders(sources), CONF]
    files = (file for folder in folders for file in (folder / group).glob("*.yaml"))
    return sorted({file.stem for file in files} - {"custom"})


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def compose_groups(
    overrides: Sequence[str], sources: Sources, inherited: Mapping[str, Any] | None = None
) -> tuple[DictConfig, dict[str, str | None]]:
    """The composed config, and the choice made in each group.

    The sections in `inherited` replace the default presets and values.
    """
    config = compose_with_hydra(overrides, sources, inherited)
    if not sources.multirun and config.hydra.sweeper.get("params"):
        raise UsageError("This config describes a sweep (hydra.sweeper.params). Add -m.")
    choices = dict(config.hydra.runtime.choices)
    with open_dict(config):
        del config["hydra"]
    if choices.get("debug") == "smoke" and "_target_" in config.data:
        # The preset shortens the built-in data's validation, by a key that a user's class may lack.
        plain = [each for each in overrides if key_of(each) != "debug"] + ["~debug"]
        if "val_max_tokens" not in compose_with_hydra(plain, sources, inherited).data:
            with open_dict(config):
                config.data.pop("val_max_tokens", None)
    keep_overridden_length(config, list(map(key_of, overrides)))
    return config, choices


def compose_with_hydra(
    overrides: Sequence[str], sources: Sources, inherited: Mapping[str, Any] | None = None
) -> DictConfig:
    """The composed config with its `hydra` node, where a sweep's sweeper and launcher are."""
    with _composing(overrides, sources, inherited) as (name, typed):
        return hydra.compose(name, typed, True)


def print_info(topic: str, overrides: Sequence[str], sources: Sources) -> None:
    """Hydra's `--info`. It prints through the root logger, which is then put back as it was."""
    root = logging.getLogger()
    level, handlers, root.handlers = root.level, root.handlers, []
    try:
        with _composing(overrides, sources) as (name, typed):
            hydra.compose(name, typed)  # so that bad input prints nothing but its error
            cast(Any, GlobalHydra.instance().hydra).show_info(topic, name, typed)
    finally:
        root.setLevel(level)
        root.handlers = handlers


@contextmanager
def _composing(
    overrides: Sequence[str], sources: Sources, inherited: Mapping[str, Any] | None = None
) -> Iterator[tuple[str, list[str]]]:
    """Set Hydra up. Yields the config's name and the overrides to give it."""
    _register_schemas()
    register_resolvers()
    for key in map(key_of, overrides):
        if _PLUGIN_KEY.match(key) and not sources.multirun:
            raise UsageError(f"{key} applies only to a sweep. Add -m, or remove it.")
        if key.startswith(("hydra.", "hydra/")) and not _PLUGIN_KEY.match(key):
            raise UsageError(
                f"{key} has no effect: of Hydra's own keys, only the sweeper's and the launcher's "
                "are read. For the output folder, set run.dir."
            )
    typed = [_in_hydra_syntax(override) for override in overrides]
    primary, name = primary_config(sources)
    others = [folder for folder in [*_user_folders(sources), CONF] if folder != primary]
    search = ",".join(quote(f"file://{folder}") for folder in others)
    with (
        _inheriting(inherited or {}) as first,
        _isolated_hydra(primary),
        explained(overrides, group_choices()),
    ):
        typed = [*first, *typed]
        if sources.stored is not None:
            name, typed = _without_defaults(sources.stored, typed)
        elif (primary, name) != (CONF, "config"):
            name, typed = _for_user_file(primary, name, typed)
        yield name, [*typed, f"hydra.searchpath=[{search}]"]


def resolve(config: Mapping[Any, Any]) -> dict[str, Any]:
    """A plain mapping, with interpolations filled in."""
    if not isinstance(config, DictConfig):
        return dict(config)
    with explained():
        plain = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], plain)


def escaped(value: Any) -> Any:
    """Escape each `${` in a plain value, so that OmegaConf sees no interpolation in it."""
    return _substitute(value, r"(\\*)\$\{", r"\1\1\\${")


def unescaped(value: Any) -> Any:
    """The inverse of `escaped`. Unlike `resolve`, it never calls a resolver for a stored file."""
    return _substitute(value, r"(\\*)\1\\\$\{", r"\1${")


def _substitute(value: Any, pattern: str, replacement: str) -> Any:
    if isinstance(value, dict):
        return {key: _substitute(item, pattern, replacement) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute(item, pattern, replacement) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value


@cache
def _register_schemas() -> None:
    """Offer each dataclass's defaults to the YAML files, as `base_NAME`."""
    store = ConfigStore.instance()
    _store_base({})
    for group, choices in choice_classes().items():
        for name, cls in choices.items():
            store.store(group=group, name=f"base_{name}", node=to_dict(cls()))


def _store_base(sections: Mapping[str, Any]) -> None:
    top = {key: value for key, value in to_dict(Config()).items() if key not in choice_classes()}
    ConfigStore.instance().store(name="base_config", node={**top, "callbacks": {}, **sections})


@contextmanager
def _inheriting(sections: Mapping[str, Any]) -> Iterator[list[str]]:
    """Put `sections` in the place of the defaults. Yields the overrides that choose them."""
    groups = [key for key in sections if key in group_choices()]
    for group in groups:
        ConfigStore.instance().store(group=group, name="_inherited", node=dict(sections[group]))
    if rest := {key: value for key, value in sections.items() if key not in groups}:
        _store_base(rest)
    try:
        yield [f"{group}=_inherited" for group in groups]
    finally:
        if rest:
            _store_base({})


def chosen_groups(overrides: Sequence[str], choices: Mapping[str, str | None]) -> set[str]:
    """The groups for which an override or a config has chosen, in place of the default."""
    entries = read_yaml(CONF / "config.yaml")["defaults"]
    defaults = dict(pair for each in entries if isinstance(each, dict) for pair in each.items())
    changed = {group for group, name in defaults.items() if choices.get(group, name) != name}
    return changed | (defaults.keys() & map(key_of, overrides))


def _user_folders(sources: Sources) -> list[Path]:
    return [_folder(path) for path in (sources.config_path, sources.config_dir) if path]


def primary_config(sources: Sources) -> tuple[Path, str]:
    """The folder and the name of the config that composition starts from."""
    name, given = sources.config_name.removesuffix(".yaml"), _user_folders(sources)
    named = user_path(f"{name}.yaml")
    if sources.config_path is not None:
        return given[0], name
    if name == "config":
        return CONF, name
    for folder in given:
        if not Path(name).is_absolute() and (folder / f"{name}.yaml").is_file():
            return folder, name
    for file in (named, SWEEPS / f"{name}.yaml"):
        if file.is_file():
            return file.parent.resolve(), file.stem
    if named.with_suffix("").is_file():
        raise UsageError(f"Hydra reads only files whose names end in .yaml. Rename {name}.")
    ready = [file.stem for file in SWEEPS.glob("*.yaml")]
    raise UsageError(f"There is no config {name}.yaml.{suggest(name, ready)}")


def _for_user_file(folder: Path, name: str, overrides: list[str]) -> tuple[str, list[str]]:
    """The name and the overrides to compose a user's file with."""
    file = folder / f"{name}.yaml"
    if not file.is_file():
        raise UsageError(f"There is no config {file}.")
    node = read_yaml(file)
    for key, kind, command in (
        ("stages", "a bundle", "python -m dragon_exp bundle"),
        ("program", "a sweep for W&B's server", "wandb sweep"),
    ):
        if key in node:
            raise UsageError(f"{name} is {kind}. Run it as: {command} {shlex.quote(str(file))}")
    return (name, overrides) if "defaults" in node else _without_defaults(node, overrides)


def _without_defaults(node: Mapping[str, Any], overrides: list[str]) -> tuple[str, list[str]]:
    """Let `parallel=fsdp` replace a section of a config without a defaults list, like a run's."""
    chosen = {override.partition("=")[0] for override in overrides} & group_choices().keys()
    kept = {key: value for key, value in node.items() if key not in chosen}
    ConfigStore.instance().store(name="_stored", node=kept)
    return "_stored", ["+" * (each.partition("=")[0] in chosen) + each for each in overrides]


@contextmanager
def _isolated_hydra(folder: Path) -> Iterator[None]:
    """Compose from `folder`, also inside a caller's own Hydra application."""
    instance = GlobalHydra.instance()
    callers, instance.hydra = instance.hydra, None
    Plugins.instance()  # registers Hydra's own sources
    sources = SourcesRegistry.instance().types
    original_source, sources["file"] = sources["file"], FileSource
    store = ConfigStore.instance().repo
    original_group, store["hydra"] = store["hydra"], _own_hydra_groups()
    try:
        with (
            hydra.initialize_config_dir(str(folder), version_base="1.3"),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        GlobalHydra.instance().hydra, sources["file"] = callers, original_source
        store["hydra"] = original_group


@cache
def _own_hydra_groups() -> dict[str, Any]:
    """Replace the ConfigStore's `hydra` group with a copy that has our sweepers and launchers.

    They are stored as Hydra's plug-ins store theirs, and over those if they are installed. A user's
    file of the same name then wins, and Hydra fills in the keys that it leaves out.
    """
    store = ConfigStore.instance()
    store.repo["hydra"] = copy.deepcopy(store.repo["hydra"])
    for file in PLUGINS.rglob("*.yaml"):
        group = file.parent.relative_to(PLUGINS).as_posix()
        store.store(group=f"hydra/{group}", name=file.stem, node=read_yaml(file))
    return store.repo["hydra"]


def _folder(path: str) -> Path:
    folder = user_path(path).resolve()
    if not folder.is_dir():
        raise UsageError(f"There is no config folder {path}.")
    return folder


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_interpolations(values: str) -> str:
    """Hydra's grammar takes a nested `${...}` only in quotes. `values` may be those of a sweep."""
    parts = split_outside_interpolations(values)
    return ",".join(quote(x) if re.fullmatch(r"\$\{.*\$\{.*\}", x) else x for x in parts)


def _in_hydra_syntax(override: str) -> str:
    """Add the `++` and the quotes that Hydra needs, so that users can leave them out."""
    key, equals, value = override.partition("=")
    if key.startswith("~"):
        return override
    if not equals and override.endswith(".yaml"):
        raise UsageError(f"To train from a config file, write -cn {override}.")
    if not equals:
        raise UsageError(f"{override} is not an override. Write KEY=VALUE; see --help.")
    key = key.lstrip("+")
    if key == "logger" and re.fullmatch(r"\[.*,.*\]", value):  # Hydra would keep the last
        raise UsageError(f"{override} names several loggers, and a run has one. Choose one.")
    if key in group_choices():
        if re.fullmatch(r"[\w.+-]*|\[[\w.+, -]*\]", value):  # `null` and `1` are names too
            value = re.sub(r"[\w.+-]+", r"'\g<0>'", value)
        return f"{key}={value}"  # `+experiment=x` is a habit from other Hydra projects
    hint = hint_of(key)
    if str not in alternatives(hint):
        value = quote_interpolations(value)
    if hint is None:
        may_be_new = key.startswith(("groups.", "callbacks.", "data.sources.", "model.options."))
        may_be_new |= key.endswith("._target_")
        return f"++{key}={value}" if may_be_new else f"{override.partition('=')[0]}={value}"
    is_literal = value == "null" or re.fullmatch(r"'.*'|\".*\"", value, re.DOTALL)
    if str in alternatives(hint) and not is_literal:
        value = quote(value)
    elif hint == list[str] and not re.search("['\"]", value):
        items = [item.strip() for item in value.removeprefix("[").removesuffix("]").split(",")]
        value = f"[{','.join(quote(item) for item in items if item)}]"
    return f"++{key}={value}"
