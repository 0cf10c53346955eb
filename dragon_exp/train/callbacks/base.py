"""Lightning's callback, typed for our module and with one more hook."""

from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer

from dragon_exp.parallel.base import Strategy
from dragon_exp.train.module import Experiment


class StepCallback(Callback):
    module: Experiment
    strategy: Strategy

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.module, self.strategy = cast(Experiment, pl_module), cast(Strategy, trainer.strategy)

    def on_step_end(self) -> None:
        """After an update and its validation, if it has one; also after step 0's validation."""

    def is_due(self, every: int | None) -> bool:
        """For slow work: on every so many steps, and at an end that nobody is waiting for."""
        step, stop = self.module.step, self.module.stop
        if stop:
            return stop.status == "finished" or stop.reason == "stop_at"
        return bool(every and step and step % every == 0)

    @property
    def state_key(self) -> str:
        return type(self).__name__  # no module path, so that checkpoints outlive a move
