"""Compose a config from overrides, with Hydra. The caller passes it on to `check_config`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from omegaconf import DictConfig, OmegaConf

from dragon_exp.config.compose import Sources, compose_groups, escaped, resolve
from dragon_exp.config.custom import custom_nodes, require_trust
from dragon_exp.config.parse import parse, parse_choice, to_dict
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.launch.starting_weights import find_source, find_start
from dragon_exp.runs.folder import RunFolder


@contextmanager
def errors_prefixed(subject: str) -> Iterator[None]:
    """Start each `UsageError` with `subject`, to say which of several configs was refused."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from None


def compose_config(
    overrides: Sequence[str],
    sources: Sources,
    trust_code: bool = False,
    earlier: Config | None = None,
) -> DictConfig:
    """The composed config. With run.init_from, the model and tokenizer default to the source's.

    A bundle passes the source's config as `earlier`, since that stage is not trained yet.
    """
    config, choices = compose_groups(overrides, sources)
    plain = resolve(config)
    if isinstance(run := plain.get("run"), dict) and run.get("init_from") and not sources.stored:
        plain.pop("model", None)  # its overrides may be keys that only the source's model has
    typed = parse(plain)
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    is_default = typed.data.tokenizer == "bytes" and "data.tokenizer" not in given
    if sources.stored is not None:
        from dragon_exp.data.reading.downloads import refuse_downloads  # imports NumPy

        for _, node in custom_nodes(typed):
            require_trust(node, "this run", trust_code)
        refuse_downloads(typed, overrides, lambda: find_start(typed, RunFolder.of(typed.run))[1])
    elif typed.run.init_from is not None:
        source, knows_depth = (earlier, True) if earlier else _source_config(typed)
        default_presets = ("dragon_tiny", typed.task.default_model)
        if "model" not in given and choices.get("model") in default_presets:
            require_trust(source.model, typed.run.init_from, trust_code or earlier is not None)
            model = escaped(to_dict(source.model)) | ({} if knows_depth else {"n_layer": "???"})
            config, _ = compose_groups(overrides, sources, model)
            if OmegaConf.is_missing(config.model, "n_layer"):
                raise UsageError(
                    f"{typed.run.init_from} does not record its depth. Give model.n_layer (the "
                    "authors' default is 6), or a preset such as model=dragon_25m."
                )
        if is_default and source.data.tokenizer is not None:
            config.data.tokenizer = escaped(source.data.tokenizer)
        if config.data.get("tokenizer") == "bpe" and config.data.get("vocab_size", 0) is None:
            config.data.vocab_size = getattr(source.data, "vocab_size", None)
    elif typed.model.own_tokenizer and is_default:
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


def _source_config(config: Config) -> tuple[Config, bool]:
    """The config to inherit from, and whether its depth is known."""
    folder = RunFolder.of(config.run)
    if folder.holds_run():  # the run inherited at its first launch; the source may be gone
        return folder.config(), True
    source = find_source(config)
    return source.config, source.kind != "bdh"
