"""A whole update with its task's part in it, for the Trainer, probes of memory and plans."""

from collections.abc import Callable, Sequence
from functools import partial

from dragon_exp.config.schema import Config
from dragon_exp.runtime.step import Engine, LossScale, MicroBatch, Outcome, compute_gradients
from dragon_exp.tasks.contracts import Committing
from dragon_exp.tasks.objective import Objective


class Stepper:
    """Without `reads_values`, as on a plan's fake tensors, fp16 looks for no overflow."""

    def __init__(self, config: Config, objective: Objective, reads_values: bool = True) -> None:
        self.config, self.loss_scale, task = config, LossScale(), objective.task
        self._scales = objective.precision == "fp16" and reads_values
        self._commit = task.commit_step if isinstance(task, Committing) else None

    def take(
        self,
        engine: Engine,
        step: int,
        passes: Sequence[MicroBatch],
        before_update: Callable[[], None] = lambda: None,
    ) -> Outcome:
        gradients = partial(compute_gradients, engine, passes, self.config.optimizer)
        outcome = self.loss_scale.attempt(engine, step, gradients) if self._scales else gradients()
        before_update()
        engine.update()
        if self._commit:
            self._commit()
        return outcome
