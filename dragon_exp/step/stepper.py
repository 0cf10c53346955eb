"""One whole optimizer step, shared by the Trainer, the memory probes and `plan`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from dragon_exp.config.schema import Config
from dragon_exp.hardware.devices import deterministic_kernels
from dragon_exp.step.contracts import Committing
from dragon_exp.step.gradients import Engine, LossScale, MicroBatch, StepResult, compute_gradients
from dragon_exp.step.objective import Objective


def is_deterministic(config: Config, accelerator: str) -> bool:
    """Resolve `trainer.deterministic`. When on, torch refuses nondeterministic operators."""
    if config.trainer.deterministic != "auto":
        return config.trainer.deterministic
    own_code = config.model.has_own_code or config.task.has_own_code
    return accelerator != "mps" and not own_code


class Stepper:
    """Pass `reads_values=False` for fake tensors, where fp16 cannot look for an overflow."""

    def __init__(self, config: Config, objective: Objective, reads_values: bool = True) -> None:
        self.config, self.loss_scale, task = config, LossScale(), objective.task
        self._scales = objective.precision == "fp16" and reads_values
        deterministic = is_deterministic(config, objective.device.type)
        self._kernels = deterministic_kernels if deterministic else nullcontext
        self._commit = task.commit_step if isinstance(task, Committing) else None

    def take(
        self,
        engine: Engine,
        step: int,
        passes: Sequence[MicroBatch],
        before_update: Callable[[], None] = lambda: None,
    ) -> StepResult:
        gradients = partial(compute_gradients, engine, passes, self.config.optimizer)
        with self._kernels():
            if self._scales:
                outcome = self.loss_scale.attempt(engine, step, gradients)
            else:
                outcome = gradients()
        before_update()
        engine.update()
        if self._commit:
            self._commit()
        return outcome
