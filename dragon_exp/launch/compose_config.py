"""From overrides to a config, with Hydra. Imports torch only to read a BDH state dict."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from omegaconf import DictConfig, OmegaConf

from dragon_exp.config.compose import Sources, compose_groups, escaped, resolve
from dragon_exp.config.custom import custom_nodes, require_trust
from dragon_exp.config.parse import parse, to_dict
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.runs.checkpoints import newest_whole
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import StoredModel, find_stored, is_torch_file


@contextmanager
def errors_prefixed(subject: str) -> Iterator[None]:
    """Say which of several configs was refused."""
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
    """Under run.init_from, the source's model and tokenizer are the defaults.

    `earlier` is the config of a source that is yet to be trained.
    """
    config, choices = compose_groups(overrides, sources)
    typed = parse(resolve(config))
    if sources.stored is not None:
        from dragon_exp.data.reading.downloads import refuse_downloads  # imports NumPy

        for _, node in custom_nodes(typed):
            require_trust(node, "this run", trust_code)
        refuse_downloads(typed, overrides, partial(_starting_weights, typed))
    elif typed.run.init_from is not None:
        given = {override.partition("=")[0].lstrip("+") for override in overrides}
        source, knows_depth = (earlier, True) if earlier else _source_config(typed)
        if "model" not in given and choices.get("model") in (
            "dragon_tiny",
            typed.task.default_model,
        ):
            require_trust(source.model, typed.run.init_from, trust_code or earlier is not None)
            model = escaped(to_dict(source.model)) | ({} if knows_depth else {"n_layer": "???"})
            config, _ = compose_groups(overrides, sources, model)
            if OmegaConf.is_missing(config.model, "n_layer"):
                raise UsageError(
                    f"{typed.run.init_from} does not record its depth. Give model.n_layer (the "
                    "authors' default is 6), or a preset such as model=dragon_25m."
                )
        is_default = typed.data.tokenizer == "bytes"
        is_default &= "data.tokenizer" not in given
        if is_default and source.data.tokenizer is not None:
            config.data.tokenizer = escaped(source.data.tokenizer)
    return config


def _starting_weights(config: Config) -> StoredModel | None:
    if checkpoint := newest_whole(RunFolder.of(config.run).checkpoints):
        return StoredModel.of(checkpoint)
    return None if config.run.init_from is None else find_source(config)


def _source_config(config: Config) -> tuple[Config, bool]:
    """The config to inherit from, and whether its depth is known."""
    folder = RunFolder.of(config.run)
    if folder.holds_run():  # it has inherited already, and its source may be gone by now
        return folder.config(), True
    source = find_source(config)
    return source.config, source.kind != "bdh"


def find_source(config: Config) -> StoredModel:
    """What run.init_from names."""
    assert config.run.init_from is not None
    path = user_path(config.run.init_from, "run.init_from").resolve()
    if not is_torch_file(path):
        try:
            return find_stored(config.run.init_from)
        except UsageError as error:
            raise UsageError(f"run.init_from: {error}") from None
    from dragon_exp.models.dragon import bdh

    weights = bdh.read_state_dict(path)
    described = Config(model=DragonConfig(**bdh.sizes(weights), dropout=bdh.DROPOUT))
    return StoredModel(path, "bdh", described, 0, len(weights["embed.weight"]), None, None)
