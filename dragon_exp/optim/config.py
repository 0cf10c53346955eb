"""The keys of each optimizer and each schedule."""

import re
from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import result
from dragon_exp.config.schema import DECAY_RAMP, Config, OptimizerConfig, ScheduleConfig
from dragon_exp.errors import UsageError

_BETAS = "Decay rates of Adam's two moments."
_FINAL = "The last learning rate, as a share of the peak."


@dataclass
class AdamWConfig(OptimizerConfig):
    name: str = "adamw"
    betas: tuple[float, float] = result((0.9, 0.999), _BETAS, least=0, below=1)
    eps: float = result(1e-8, "Added to Adam's denominator.", above=0)

    implementation = "dragon_exp.optim.build.build_adamw"
    is_elementwise = True
    state_copies = 2


@dataclass
class BitNetConfig(AdamWConfig):
    name: str = "bitnet"
    betas: tuple[float, float] = result((0.9, 0.95), _BETAS, least=0, below=1)
    weight_decay_final: float | None = result(0.0, DECAY_RAMP, least=0)


@dataclass
class MuonConfig(AdamWConfig):
    name: str = "muon"
    match: str | None = result(None, "Which matrices take Muon; null is the hidden ones.")
    momentum: float = result(0.95, "Muon's Nesterov momentum.", least=0, below=1)
    per_head: bool = result(True, "Orthogonalize a stack of matrices one by one.")
    adjust_lr: Literal["match_rms_adamw", "original"] = result(
        "match_rms_adamw", "How a matrix's shape scales its learning rate."
    )

    implementation = "dragon_exp.optim.build.build_muon"
    is_elementwise = False
    state_copies = 1

    def check(self, config: Config) -> None:
        super().check(config)
        check_pattern("optimizer.match", self.match)


@dataclass
class SgdConfig(OptimizerConfig):
    name: str = "sgd"
    weight_decay: float = result(0.0, "L2 penalty, added to the gradient.", least=0)
    momentum: float = result(0.0, "Momentum.", least=0, below=1)

    implementation = "dragon_exp.optim.build.build_sgd"
    is_elementwise = True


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

    def check(self, config: Config) -> None:
        if self.model_size is None and config.model.n_embd is None:
            raise UsageError("The noam schedule needs its model_size with your own model.")

    def resolve(self, config: Config) -> None:
        self.model_size = self.model_size or config.model.n_embd


@dataclass
class WsdConfig(ScheduleConfig):
    name: str = "wsd"
    decay_fraction: float = result(0.2, "Last share of the steps, which decays.", above=0, most=1)
    final_scale: float = result(0.0, _FINAL, least=0, most=1)


@dataclass
class CooldownConfig(ScheduleConfig):
    name: str = "cooldown"
    start: int | None = result(
        None, "The last step at the peak; null is the fork's step, or the warm-up's end.", least=0
    )
    final_scale: float = result(0.0, _FINAL, least=0, most=1)

    def fork_at(self, step: int) -> None:
        self.start = step if self.start is None else self.start


@dataclass
class BitNetScheduleConfig(ScheduleConfig):
    name: str = "bitnet"
    warmup_steps: int | None = result(  # type: ignore[assignment]
        None, "Steps of linear warm-up; null is a twentieth of the steps, at most 375.", least=0
    )


CHOICES = [
    *(AdamWConfig, MuonConfig, BitNetConfig, SgdConfig),
    *(CosineConfig, ConstantConfig, LinearConfig, ExponentialConfig, StepConfig, NoamConfig),
    *(WsdConfig, CooldownConfig, BitNetScheduleConfig),
]


def check_pattern(key: str, pattern: str | None) -> None:
    if pattern and pattern.startswith("re:"):
        try:
            re.compile(pattern.removeprefix("re:"))
        except (re.error, OverflowError) as error:
            raise UsageError(f"{key} is not a regular expression: {error}.") from None
