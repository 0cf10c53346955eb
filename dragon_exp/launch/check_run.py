"""Everything that can be refused is refused here, before a run's folder exists."""

from torch import nn

from dragon_exp.checkpoint.tensors import read_weights
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import differences, result_keys
from dragon_exp.data.config import DragonConfig
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.reading.sources import cache_folder
from dragon_exp.errors import UsageError
from dragon_exp.launch.compose_config import find_source
from dragon_exp.models.build import check_weights, outline
from dragon_exp.models.dragon import bdh
from dragon_exp.optim.build import build_optimizer, muon_matrices
from dragon_exp.optim.groups import Groups
from dragon_exp.parallel.build import check_installed, check_support
from dragon_exp.config.layout import Layout
from dragon_exp.runs.checkpoints import Checkpoint, newest_whole
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import Stored
from dragon_exp.step.build_task import build_task
from dragon_exp.tasks.distill.artifacts import check_artifacts
from dragon_exp.tasks.distill.dataset import ImageDataset
from dragon_exp.tasks.stream.task import check_stream
from dragon_exp.train.callbacks.build import build_logger, sample_configs


def check_mode(config: Config, folder: RunFolder, stored: Config | None) -> None:
    folder.check_usable()
    if config.run.mode == "fresh" and stored:
        raise UsageError(
            f"run.mode=fresh, but {folder.path} holds a run. Remove it, or choose another run.name."
        )
    if config.run.mode == "resume" and not (stored and any(folder.checkpoints.glob("step-*"))):
        raise UsageError(
            f"run.mode=resume, but {folder.path} has no checkpoint. Name the run with run.name or "
            "run.dir, or use run.mode=auto."
        )


def find_start(config: Config, folder: RunFolder) -> tuple[Checkpoint | None, Stored | None]:
    """The checkpoint to continue from, and the weights to start with: its, or run.init_from's."""
    if checkpoint := newest_whole(folder.checkpoints):
        return checkpoint, Stored.of(checkpoint)
    return None, None if config.run.init_from is None else find_source(config)


def has_other_data(folder: RunFolder, dataset: Dataset) -> bool:
    """Than the run that the folder holds."""
    return bool(folder.spec()["data"]["fingerprint"] != dataset.fingerprint)


def check_launch(
    config: Config, layout: Layout, dataset: Dataset, source: Stored | None
) -> nn.Module:
    """The model's outline, if the run can start here, from the weights of `source` if any."""
    check_installed(layout)
    model = check_training(config, layout, dataset)
    if isinstance(dataset, ImageDataset):
        dataset.teacher.check(cache_folder(dataset.data))
    if source:
        _check_source(config, model, source, dataset)
    return model


def check_training(config: Config, layout: Layout, dataset: Dataset) -> nn.Module:
    """The checks that hold on any machine, so also in a plan."""
    model = outline(config.model, getattr(dataset, "vocab_size", None))
    groups = Groups(config.groups, model)
    groups.check_trainable(config.trainer.max_steps)
    matrices = muon_matrices(config.optimizer, model)
    build_optimizer(config, dict(model.named_parameters()), groups, matrices)
    check_stream(config, layout, model)
    check_artifacts(config, model)
    check_support(config, layout, model, build_task(config, dataset))
    if config.memory.lean and not isinstance(config.model, DragonConfig):
        raise UsageError("memory.lean is for Dragon's neurons. Use memory.recompute_every=1.")
    build_logger(config, RunFolder.of(config.run))
    sample_configs(config, dataset)
    return model


def _check_source(config: Config, model: nn.Module, source: Stored, dataset: Dataset) -> None:
    check_weights(model, read_weights(source).shapes, source.path)
    changed = differences(result_keys(source.config), result_keys(config))
    unknown = {"model.n_layer", "model.dropout"} if source.kind == "bdh" else set()
    lines = [
        line for key, line in changed.items() if key.startswith("model.") and key not in unknown
    ]
    if getattr(getattr(dataset, "tokenizer", None), "definition", None) != source.tokenizer:
        names = (getattr(each.data, "tokenizer", None) for each in (source.config, config))
        lines.append("data.tokenizer: {!r} -> {!r}".format(*names))
    log.info(f"Starting from the weights of {source.path}")
    if source.kind == "bdh" and isinstance(config.model, DragonConfig):
        log.info(
            f"That file records no dropout. This run has model.dropout={config.model.dropout}; "
            f"the authors' default is {bdh.DROPOUT}."
        )
    if lines:
        log.info(f"This run differs from that one: {'; '.join(lines)}")
