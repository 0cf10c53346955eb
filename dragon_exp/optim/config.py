"""Schema: optimizers, schedules and parameter groups."""

from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import MOST_FP32, Custom, Node, result

_BETAS = "Decay rates of Adam's two moments."
_FINAL = "The last learning rate, as a share of the peak."
_RAMP = "If set, the decay goes linearly to this over the schedule's second half."


@dataclass
class OptimizerConfig(Node):
    lr: float = result(1e-3, "Peak learning rate.", least=0)
    weight_decay: float = result(0.1, "Weight decay, on every tensor.", least=0)
    weight_decay_final: float | None = result(None, _RAMP, least=0)
    clip_norm: float | None = result(None, "Clip the global gradient norm to this.", above=0)
    clip_value: float | None = result(
        None, "Or clip each gradient element to ± this.", above=0, most=MOST_FP32
    )


@dataclass
class AdamWConfig(OptimizerConfig):
    name: str = "adamw"
    betas: tuple[float, float] = result((0.9, 0.999), _BETAS, least=0, below=1)
    eps: float = result(1e-8, "Added to Adam's denominator.", above=0)


@dataclass
class BitNetConfig(AdamWConfig):
    name: str = "bitnet"
    betas: tuple[float, float] = result((0.9, 0.95), _BETAS, least=0, below=1)
    weight_decay_final: float | None = result(0.0, _RAMP, least=0)


@dataclass
class MuonConfig(AdamWConfig):
    name: str = "muon"
    match: str | None = result(None, "Which matrices take Muon; null is the hidden ones.")
    momentum: float = result(0.95, "Muon's Nesterov momentum.", least=0, below=1)
    per_head: bool = result(True, "Orthogonalize a stack of matrices one by one.")
    adjust_lr: Literal["match_rms_adamw", "original"] = result(
        "match_rms_adamw", "How a matrix's shape scales its learning rate."
    )


@dataclass
class SgdConfig(OptimizerConfig):
    name: str = "sgd"
    weight_decay: float = result(0.0, "L2 penalty, added to the gradient.", least=0)
    momentum: float = result(0.0, "Momentum.", least=0, below=1)


@dataclass
class CustomOptimizer(Custom, OptimizerConfig):
    pass


@dataclass
class ScheduleConfig(Node):
    warmup_steps: int = result(20, "Steps of linear warm-up.", least=0)
    total_steps: int | None = result(
        None, "Length of the schedule; null is `trainer.max_steps` at the first launch.", least=1
    )


@dataclass
class ConstantConfig(ScheduleConfig):
    name: str = "constant"


@dataclass
class CosineConfig(ScheduleConfig):
    name: str = "cosine"
    final_scale: float = result(0.1, _FINAL, least=0, most=1)


@dataclass
class LinearConfig(ScheduleConfig):
    name: str = "linear"
    final_scale: float = result(0.1, _FINAL, least=0, most=1)


@dataclass
class ExponentialConfig(ScheduleConfig):
    name: str = "exponential"
    gamma: float = result(0.999, "Factor applied at each step.", above=0, most=1)


@dataclass
class StepConfig(ScheduleConfig):
    name: str = "step"
    gamma: float = result(0.5, "Factor applied every `step_size` steps.", above=0, most=1)
    step_size: int = result(100, "Steps between drops.", least=1)


@dataclass
class NoamConfig(ScheduleConfig):
    name: str = "noam"
    warmup_steps: int = result(20, "Steps of linear warm-up.", least=1)
    model_size: int | None = result(None, "Width in the formula; null is `model.n_embd`.", least=1)


@dataclass
class WsdConfig(ScheduleConfig):
    name: str = "wsd"
    decay_fraction: float = result(0.2, "Last share of the steps, which decays.", above=0, most=1)
    final_scale: float = result(0.0, _FINAL, least=0, most=1)


@dataclass
class BitNetScheduleConfig(ScheduleConfig):
    name: str = "bitnet"
    warmup_steps: int | None = result(  # type: ignore[assignment]
        None, "Steps of linear warm-up; null is a twentieth of the steps, at most 375.", least=0
    )


@dataclass
class GroupConfig:
    match: str | None = result(
        None,
        "A glob, a module's name, or `re:` and a regular expression; null is the group's name.",
    )
    lr_scale: float = result(1.0, "Factor on the learning rate.", least=0)
    weight_decay: float | None = result(None, "The group's own weight decay.", least=0)
    schedule: ScheduleConfig | None = result(None, "Its own schedule: a name, or a mapping.")
    freeze_from: int | None = result(None, "First frozen step; 0 if only the end is set.", least=0)
    freeze_until: int | None = result(None, "The step at which it thaws; null is never.", least=0)

    @property
    def freezes(self) -> bool:
        return self.freeze_from is not None or self.freeze_until is not None

    def frozen_at(self, step: int) -> bool:
        """Whether the update that follows `step` completed ones leaves this group alone."""
        thawed = self.freeze_until is not None and step >= self.freeze_until
        return self.freezes and step >= (self.freeze_from or 0) and not thawed

    @property
    def always_frozen(self) -> bool:
        return self.freeze_from == 0 and self.freeze_until is None
