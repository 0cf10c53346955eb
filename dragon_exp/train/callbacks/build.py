"""The callbacks of a run, in the order in which they must act."""

import importlib.util
from typing import cast

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint

from dragon_exp.config.fields import Custom
from dragon_exp.config.instantiate import instantiate
from dragon_exp.config.schema import Config
from dragon_exp.config.sections import (
    EarlyStoppingConfig,
    SamplesConfig,
    TensorBoardConfig,
    WandbConfig,
)
from dragon_exp.data.config import LmConfig
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.text import TextDataset
from dragon_exp.errors import UsageError
from dragon_exp.parallel.config import PipelineConfig
from dragon_exp.runs.folder import RunFolder
from dragon_exp.tasks.distill.artifacts import Artifacts, artifact_configs
from dragon_exp.tasks.gdpo.config import GdpoConfig
from dragon_exp.tasks.gdpo.rollout_log import Rollouts
from dragon_exp.tasks.lm.config import NeuronsConfig
from dragon_exp.tasks.lm.neurons import Neurons
from dragon_exp.tasks.lm.samples import Samples
from dragon_exp.train.callbacks.base import StepCallback
from dragon_exp.train.callbacks.checkpoints import Checkpoints
from dragon_exp.train.callbacks.early_stopping import EarlyStopping
from dragon_exp.train.callbacks.freezing import Freezing
from dragon_exp.train.callbacks.metrics_file import Record
from dragon_exp.train.callbacks.pipeline_traffic import PipelineTraffic
from dragon_exp.train.callbacks.profile import Profile
from dragon_exp.train.callbacks.progress import ProgressReport
from dragon_exp.train.callbacks.throughput import Throughput
from dragon_exp.train.loggers.base import CopyRows, RunLogger
from dragon_exp.train.loggers.tensorboard import TensorBoardCopy
from dragon_exp.train.loggers.wandb_logger import WandbLogger


def build_logger(config: Config, folder: RunFolder) -> RunLogger | None:
    if isinstance(config.logger, TensorBoardConfig):
        if importlib.util.find_spec("tensorboard") is None:
            raise UsageError("logger=tensorboard needs the package: pip install tensorboard")
        return TensorBoardCopy(folder)
    return WandbLogger(config, folder) if isinstance(config.logger, WandbConfig) else None


def users_callbacks(config: Config) -> list[Callback]:
    made = []
    for name, node in config.callbacks.items():
        if isinstance(node, Custom):
            made.append(instantiate(node, f"callbacks.{name}"))
            if not isinstance(made[-1], Callback):
                raise UsageError(f"callbacks.{name} is not a lightning.pytorch.Callback.")
            if isinstance(made[-1], Checkpoint):
                raise UsageError(f"callbacks.{name}: use the checkpoint.* keys to save a run.")
    return made


def sample_configs(config: Config, dataset: Dataset) -> list[SamplesConfig]:
    """The samples to write. The default one goes quietly where there is no text to write."""
    nodes = {k: v for k, v in config.callbacks.items() if isinstance(v, SamplesConfig)}
    tokenizer = getattr(dataset, "tokenizer", None)
    writes_text = isinstance(dataset, TextDataset)
    writes_text &= isinstance(config.task, LmConfig)
    for name, node in nodes.items():
        if node != SamplesConfig() and not writes_text:
            raise UsageError(
                f"callbacks.{name} needs task=lm or lm_stream, and text data. Remove its keys."
            )
        if node != SamplesConfig() and tokenizer and not len(tokenizer.encode([node.prompt])[0]):
            raise UsageError(f"callbacks.{name}.prompt has no tokens. Give at least one word.")
    return list(nodes.values()) if writes_text else []


def step_callbacks(
    config: Config,
    dataset: Dataset,
    folder: RunFolder,
    record: Record | None,
    logger: RunLogger | None,
) -> list[StepCallback]:
    """A step's row is complete before it is written, and written before its checkpoint is."""
    clock = Throughput()
    stoppers = [n for n in config.callbacks.values() if isinstance(n, EarlyStoppingConfig)]
    text = cast(TextDataset, dataset)
    samplers = [  # a sample sees as far back as training did
        Samples(node, folder, text.tokenizer, text.seq_len * text.stretch, clock.pause)
        for node in sample_configs(config, dataset)
    ]
    return [
        *([Freezing()] if any(group.freezes for group in config.groups.values()) else []),
        *([Profile(folder.path, traced)] if (traced := config.trainer.profile_steps) else []),
        *map(EarlyStopping, stoppers),
        clock,
        *([PipelineTraffic()] if isinstance(config.parallel, PipelineConfig) else []),
        *(Neurons(node) for node in config.callbacks.values() if isinstance(node, NeuronsConfig)),
        *([record, ProgressReport()] if record else []),
        *([Rollouts(folder)] if record and isinstance(config.task, GdpoConfig) else []),
        Checkpoints(folder, clock.pause),
        *samplers,
        *(Artifacts(*named, folder, clock.pause) for named in artifact_configs(config).items()),
        *([CopyRows(logger, samplers)] if logger else []),
    ]
