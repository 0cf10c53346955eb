"""Compose a config from overrides, with Hydra. The caller passes it on to `check_config`."""

from collections.abc import Sequence
from typing import cast

from omegaconf import DictConfig, OmegaConf

from dragon_exp.config.compose import (
    Sources,
    chosen_groups,
    compose_groups,
    escaped,
    key_of,
    resolve,
)
from dragon_exp.config.custom import custom_nodes, require_trust
from dragon_exp.config.parse import parse, parse_choice, to_dict
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.launch.fork import fork_point, inheritance
from dragon_exp.launch.starting_weights import find_source, find_start
from dragon_exp.runs.folder import RunFolder


def compose_config(
    overrides: Sequence[str],
    sources: Sources,
    trust_code: bool = False,
    earlier: Config | None = None,
) -> DictConfig:
    """The composed config. With run.init_from, the model and tokenizer default to the source's.

    With run.fork_from, every key does. A bundle passes the source's config as `earlier`, since
    that stage is not trained yet.
    """
    if sources.stored is None and _overrides_fork(overrides):
        return _compose_fork(overrides, sources, trust_code)
    config, choices = compose_groups(overrides, sources)
    plain = resolve(config)
    if isinstance(run := plain.get("run"), dict) and run.get("init_from") and not sources.stored:
        plain.pop("model", None)  # its overrides may be keys that only the source's model has
    typed = parse(plain)
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    has_default_tokenizer = typed.data.tokenizer == "bytes" and "data.tokenizer" not in given
    if sources.stored is not None:
        from dragon_exp.data.reading.downloads import refuse_downloads  # imports NumPy

        for _, node in custom_nodes(typed):
            require_trust(node, "this run", trust_code)
        refuse_downloads(typed, overrides, lambda: find_start(typed, RunFolder.of(typed.run))[1])
    elif typed.run.fork_from is not None:  # a config file sets it
        return _compose_fork(overrides, sources, trust_code)
    elif typed.run.init_from is not None:
        source, knows_depth = (earlier, True) if earlier else _source_config(typed)
        default_presets = ("dragon_tiny", typed.task.default_model)
        if "model" not in given and choices.get("model") in default_presets:
            require_trust(source.model, typed.run.init_from, trust_code or earlier is not None)
            model = escaped(to_dict(source.model)) | ({} if knows_depth else {"n_layer": "???"})
            config, _ = compose_groups(overrides, sources, {"model": model})
            if OmegaConf.is_missing(config.model, "n_layer"):
                raise UsageError(
                    f"{typed.run.init_from} does not record its depth. Give model.n_layer (the "
                    "authors' default is 6), or a preset such as model=dragon_25m."
                )
        if has_default_tokenizer and source.data.tokenizer is not None:
            config.data.tokenizer = escaped(source.data.tokenizer)
        if config.data.get("tokenizer") == "bpe" and config.data.get("vocab_size", 0) is None:
            config.data.vocab_size = getattr(source.data, "vocab_size", None)
    elif typed.model.own_tokenizer and has_default_tokenizer:
        config.data.tokenizer = escaped(typed.model.own_tokenizer)
    _apply_trust(config, trust_code)
    return config


def _apply_trust(config: DictConfig, trust_code: bool) -> None:
    """Code that comes with a model is a stranger's, so even a new config needs --trust-code."""
    model = parse_choice("model", resolve(config).get("model", {}), "model")
    if not model.has_own_code:
        require_trust(model, "this model", trust_code)
    for key, value in model.keys_when_trusted().items() if trust_code else ():
        OmegaConf.update(config, f"model.{key}", value, force_add=True)


def _overrides_fork(overrides: Sequence[str]) -> bool:
    values = [each.partition("=")[2] for each in overrides if key_of(each) == "run.fork_from"]
    return bool(values) and values[-1] != "null"


def _compose_fork(overrides: Sequence[str], sources: Sources, trust_code: bool) -> DictConfig:
    """The parent's config, with the overrides and the user's files applied on top."""
    # Find the parent first, without the overrides that may name keys that only the parent has.
    early = [x for x in overrides if "." not in key_of(x) or key_of(x).startswith("run.")]
    config, choices = compose_groups(early, sources)
    placed = parse({"run": resolve(config.run)})
    folder = RunFolder.of(placed.run)
    path, step, parent = fork_point(placed, folder)
    inherited = inheritance(parent, step, chosen_groups(overrides, choices))
    has_started = folder.holds_run()  # then `parent` is its own config, overrides included
    given = set(map(key_of, overrides))
    for key, node in custom_nodes(parent):
        is_kept = key.partition(".")[0] in inherited and f"{key}._target_" not in given
        require_trust(node, path, trust_code or not is_kept)
    # The parent may have a key that `+` adds, and a started fork lacks one that `~` removes.
    adapted = [
        f"++{each.lstrip('+')}" if each.startswith("+") and "." in key_of(each) else each
        for each in overrides
        if not (has_started and each.startswith("~"))
    ]
    if "model" in choices:
        config, _ = compose_groups(adapted, sources, escaped(inherited))
    else:  # the user's file has no defaults list
        merged = OmegaConf.merge(escaped(inherited), compose_groups(adapted, sources)[0])
        config = cast(DictConfig, merged)
    config.run.fork_from = escaped(path)
    _apply_trust(config, trust_code)
    if "data" in inherited and not has_started:
        from dragon_exp.data.reading.downloads import refuse_downloads  # imports NumPy

        forked = parse(resolve(config))
        refuse_downloads(forked, overrides, lambda: find_source(forked))
    return config


def _source_config(config: Config) -> tuple[Config, bool]:
    """The config to inherit from, and whether its depth is known."""
    folder = RunFolder.of(config.run)
    if folder.holds_run():  # the run inherited at its first launch; the source may be gone
        return folder.config(), True
    source = find_source(config)
    assert source
    return source.config, source.kind != "bdh"
