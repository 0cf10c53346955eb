"""The whole config, and the choices of each of its groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dragon_exp.config import sections as run
from dragon_exp.config.fields import Custom, Node, result
from dragon_exp.config.sections import CheckpointConfig, RunConfig, TrainerConfig, WandbConfig
from dragon_exp.data import config as model
from dragon_exp.data.config import DataConfig, DragonConfig, LmConfig, TextConfig
from dragon_exp.optim import config as optim
from dragon_exp.optim.config import GroupConfig, OptimizerConfig, ScheduleConfig
from dragon_exp.parallel import config as parallel
from dragon_exp.parallel.config import MemoryConfig, ParallelConfig
from dragon_exp.tasks.distill import config as distill
from dragon_exp.tasks.gdpo import config as gdpo
from dragon_exp.tasks.lm import config as neurons
from dragon_exp.tasks.stream import config as stream


def _by_name(classes: Sequence[type[Node]]) -> dict[str, type[Node]]:
    return {cls.name: cls for cls in classes}


CHOICES: dict[str, dict[str, type[Node]]] = {
    "model": _by_name([model.DragonConfig, model.GptConfig, distill.VisionConfig, Custom]),
    "data": _by_name(
        [
            model.TextConfig,
            gdpo.SudokuConfig,
            gdpo.PromptsConfig,
            distill.ImagesConfig,
            model.CustomData,
        ]
    ),
    "task": _by_name(
        [model.LmConfig, stream.StreamConfig, gdpo.GdpoConfig, distill.DistillConfig, Custom]
    ),
    "optimizer": _by_name(
        [
            optim.AdamWConfig,
            optim.MuonConfig,
            optim.BitNetConfig,
            optim.SgdConfig,
            optim.CustomOptimizer,
        ]
    ),
    "schedule": _by_name(
        [
            optim.CosineConfig,
            optim.ConstantConfig,
            optim.LinearConfig,
            optim.ExponentialConfig,
            optim.StepConfig,
            optim.NoamConfig,
            optim.WsdConfig,
            optim.BitNetScheduleConfig,
        ]
    ),
    "parallel": _by_name(
        [
            parallel.ParallelConfig,
            parallel.DdpConfig,
            parallel.FsdpConfig,
            parallel.HsdpConfig,
            parallel.ZeroConfig,
            parallel.DeepSpeedPipelineConfig,
            parallel.PipelineConfig,
            parallel.InterleavedConfig,
            parallel.TensorConfig,
            parallel.HybridConfig,
        ]
    ),
    "logger": _by_name([run.WandbConfig, run.TensorBoardConfig, run.NoLoggerConfig]),
    "callbacks": _by_name(
        [
            run.EarlyStoppingConfig,
            run.SamplesConfig,
            neurons.NeuronsConfig,
            distill.ArtifactsConfig,
            Custom,
        ]
    ),
}


@dataclass
class Config:
    seed: int = result(0, "Seeds weights, data order and dropout.", least=0, below=2**62)
    model: Node = field(default_factory=DragonConfig)
    data: DataConfig = field(default_factory=TextConfig)
    task: Node = field(default_factory=LmConfig)
    optimizer: OptimizerConfig = field(default_factory=optim.AdamWConfig)
    schedule: ScheduleConfig = field(default_factory=optim.CosineConfig)
    groups: dict[str, GroupConfig] = field(default_factory=dict)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    callbacks: dict[str, Node] = field(default_factory=dict)
    logger: Node = field(default_factory=WandbConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    run: RunConfig = field(default_factory=RunConfig)
