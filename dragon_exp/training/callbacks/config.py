"""The keys of the callbacks that suit any task."""

from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import execution, result
from dragon_exp.config.schema import CallbackConfig, Config
from dragon_exp.errors import UsageError


@dataclass
class EarlyStoppingConfig(CallbackConfig):
    name: str = "early_stopping"
    monitor: str = result("val/loss", "The validation metric to watch.")
    mode: Literal["min", "max"] = result("min", "Which way is better.")
    patience: int = result(3, "Validations without a gain before the run ends.", least=1)
    min_delta: float = result(0.0, "The least change that counts as a gain.", least=0)

    implementation = "dragon_exp.training.callbacks.early_stopping.EarlyStopping"
    ends_runs = True

    def check(self, config: Config) -> None:
        if not config.trainer.val_every:
            raise UsageError(f"{self.key_in(config)} needs validations. Set trainer.val_every.")


@dataclass
class SwaConfig(CallbackConfig):
    name: str = "swa"
    start: int | None = result(
        None, "The first step in the average; null is 80% of `schedule.total_steps`.", least=1
    )
    every: int = result(1, "Steps between the weights in the average.", least=1)

    implementation = "dragon_exp.training.callbacks.averaging.Swa"
    averages = True

    def first_step(self, config: Config) -> int:
        steps = config.schedule.total_steps or config.trainer.max_steps
        return self.start or max(1, steps * 4 // 5)

    def check(self, config: Config) -> None:
        key = self.key_in(config)
        if self.first_step(config) > config.trainer.max_steps:
            raise UsageError(
                f"{key} would start at step {self.first_step(config)}, after the run has ended. "
                f"Lower {key}.start."
            )
        if config.parallel.uses_deepspeed:
            raise UsageError(
                f"{key} cannot reach the weights of parallel={config.parallel.name}. Use "
                "parallel=fsdp or ddp."
            )


@dataclass
class CurveConfig(CallbackConfig):
    name: str = "curve"
    every: int | None = execution(None, "Steps between pictures, besides the last.", least=1)

    implementation = "dragon_exp.training.callbacks.curve.Curve"


CHOICES = [EarlyStoppingConfig, SwaConfig, CurveConfig]
