"""The keys of the callbacks that suit any task."""

from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import result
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


CHOICES = [EarlyStoppingConfig]
