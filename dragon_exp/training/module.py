"""The LightningModule: the same for every model, task and layout."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from dragon_exp.errors import RunError
from dragon_exp.hardware.devices import to_device
from dragon_exp.lightning_internals import set_global_step
from dragon_exp.optim.build import apply_settings, settings_at
from dragon_exp.parallel.base import Strategy
from dragon_exp.runs.console import log
from dragon_exp.runs.job import Job
from dragon_exp.runs.media import Media
from dragon_exp.runs.rows import Row
from dragon_exp.seeds import derive_seed, seed_generators
from dragon_exp.step.batches import Batches, Loader, ValidationBatch, passes_of, validation_metrics
from dragon_exp.step.capture import StepProgram
from dragon_exp.step.contracts import Preparing
from dragon_exp.step.gradients import MicroBatch, StepResult, Sums, add_up, means
from dragon_exp.step.stepper import Stepper
from dragon_exp.training.clock import StepClock


class Stop(NamedTuple):
    status: Literal["finished", "stopped"]
    reason: str


class Experiment(LightningModule):
    """Callbacks read `step` (completed updates), `model` and `config`, and may `log`."""

    def __init__(self, job: Job, strategy: Strategy, batches: Batches, captures: bool) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config, self.folder, self.captures = job.config, job.folder, captures
        self.objective, self.groups, self.batches = strategy.objective, strategy.groups, batches
        self.clock = StepClock(self.objective.device)
        self.program: StepProgram | None = None
        self.step = 0
        self.stop: Stop | None = None
        self.owes_validation = True  # this step's validation is due and has not run yet
        self.row: dict[str, Any] = {}  # this step's metrics
        self.media: dict[str, Media] = {}  # this step's pictures and tables, on rank 0
        self.samples: list[Row] = []  # the text that this step has generated, on rank 0
        self.stepper = Stepper(job.config, self.objective)
        self.loss_scale = self.stepper.loss_scale
        self._prepares = isinstance(self.objective.task, Preparing)
        self._unfetched: list[StepResult] = []
        self._warned_of_empty_step = False
        self._validation: list[Sums] = []
        self._validation_rounds = 0

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning stores each hook's name on the module. nn.Module's checks would slow that down.
        if value is None or isinstance(value, str):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def model(self) -> nn.Module:
        return self.objective.model

    @property
    def strategy(self) -> Strategy:
        """Not an attribute, so that a callback can deep-copy the module without process groups."""
        return cast(Strategy, self.trainer.strategy)

    @property
    def writes_row(self) -> bool:
        """Whether this step has a row in metrics.jsonl. A row waits for its step's validation."""
        is_due = self.step % self.config.trainer.log_every == 0 or "val/loss" in self.row
        return is_due and not self.owes_validation

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.strategy.optimizer

    def on_fit_start(self) -> None:
        set_global_step(self.trainer, self.step)

    def train_dataloader(self) -> Loader:
        steps = range(self.step, self.config.trainer.max_steps)
        return Loader(lambda: map(self.batches.training, steps), max(1, len(steps)))

    def val_dataloader(self) -> Loader:
        def until_stopped() -> Iterator[ValidationBatch]:
            return takewhile(lambda _: self.stop is None, self.batches.validation())

        return Loader(until_stopped, self.batches.validation_rounds)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # A captured step copies the batch from the host straight into its own input tensors.
        stays_on_host = self.captures and self.trainer.training and not self._prepares
        return batch if stays_on_host else to_device(batch, device)

    def training_step(self, batches: Sequence[MicroBatch]) -> Tensor:
        optimizer = self.strategy.optimizer
        apply_settings(optimizer, self.config, self.step)
        seed_generators(derive_seed("step", self.config.seed, self.step, self.strategy.rng_stream))
        if self._prepares:
            batches = passes_of(self.objective.task, self.step, batches, self.strategy)
        if self.captures and self.program is None:
            self.program = StepProgram(self.model, optimizer, self._take_step, batches)
        if self.program:
            outcome = self.program.take_step(batches)
            self.strategy.watch_replay()
        else:
            outcome = self._take_step(batches)
        self.step += 1
        set_global_step(self.trainer, self.step)
        self._unfetched.append(outcome)
        return outcome.totals[0]

    def _take_step(self, batches: Sequence[MicroBatch]) -> StepResult:
        return self.stepper.take(self.strategy, self.step, batches, self._call_gradient_hooks)

    def _call_gradient_hooks(self) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_after_backward(self.trainer, self)
            callback.on_before_optimizer_step(self.trainer, self, self.strategy.optimizer)

    def fetch_step_metrics(self) -> None:
        """Log this step's metrics from the device. Fail if a step since the last call diverged."""
        unfetched, self._unfetched = self._unfetched, []
        if not unfetched:
            return
        totals = torch.stack([outcome.totals for outcome in unfetched]).tolist()
        for step, (loss, norm, count) in enumerate(totals, start=self.step - len(totals) + 1):
            if not math.isfinite(loss + norm):
                raise diverged(step, f"the loss is {loss:.4g} and the gradient's norm {norm:.4g}")
            if not count and not self._warned_of_empty_step:
                self._warned_of_empty_step = True
                log.warning(
                    f"Every target of step {step} is masked. Such steps log no loss. If prompts "
                    "fill whole rows, raise data.seq_len or data.batch_size."
                )
        loss, norm, count = totals[-1]
        lr, weight_decay = settings_at(self.config, None, self.step - 1)
        metrics = {"loss": loss, "lr": lr, "grad_norm": norm, "weight_decay": weight_decay}
        if not count:
            del metrics["loss"]
        for name, group in self.config.groups.items():
            if group.lr_scale != 1 or group.schedule is not None:
                metrics[f"lr/{name}"] = settings_at(self.config, name, self.step - 1)[0]
        sums = self.strategy.sum_metrics(unfetched[-1].metrics)
        metrics |= means(sums, count)
        self.log_dict({f"train/{name}": value for name, value in metrics.items()})

    def on_validation_start(self) -> None:
        self._validation, self._validation_rounds = [], 0

    def validation_step(self, item: ValidationBatch) -> None:
        seed_generators(derive_seed("validation", item.first_row))
        sums = self.strategy.evaluate(item.batch)
        self._validation_rounds += 1
        if self._validation_rounds == self.batches.validation_rounds:
            self.strategy.release()  # so that callbacks find the parameters that are trained
        if sums is not None and item.counts:
            sums = item.by_part(sums)
            self._validation = [add_up([*self._validation, sums], self.objective.device)]

    def on_validation_epoch_end(self) -> None:
        if self._validation_rounds < self.batches.validation_rounds:
            return  # stopped part way, so the next launch validates this step again
        loss, size, metrics = add_up(self._validation, self.objective.device)
        total, count = self.strategy.sum_over_world(torch.stack([loss, size])).tolist()
        if not math.isfinite(total):
            raise diverged(self.step, f"the validation loss is {total}")
        sums = self.strategy.sum_metrics(metrics)
        self.log_dict(validation_metrics(total, count, sums, self.batches.dataset))
        self.owes_validation = False

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Put rank 0's value in this step's row, as it is: there are no epochs to average over."""
        self.row[name] = value
        self.trainer.callback_metrics[name] = torch.as_tensor(value)

    def progress_state(self) -> dict[str, Any]:
        """The state to checkpoint: whatever cannot be computed from the config and the step."""
        task, stop = self.objective.task, self.stop
        ended_early = stop and stop.status == "finished" and stop.reason != "max_steps"
        return {
            "ended_by": stop.reason if stop and ended_early else None,
            "loss_scale": self.loss_scale.value,
            "row": self.row if self.owes_validation else {},
            "task": task.state_dict() if hasattr(task, "state_dict") else None,
        }

    def load_progress(self, step: int, owes_validation: bool, state: dict[str, Any]) -> None:
        self.step, self.owes_validation = step, owes_validation
        self.loss_scale.value, self.row = state["loss_scale"], state["row"]
        self.stop = Stop("finished", state["ended_by"]) if state["ended_by"] else None
        if hasattr(self.objective.task, "load_state_dict"):
            self.objective.task.load_state_dict(state["task"])


def diverged(step: int, what: str) -> RunError:
    return RunError(
        f"Training diverged: at step {step} {what}, which is not finite. Earlier checkpoints are "
        "kept. Try a lower optimizer.lr, or optimizer.clip_norm=1."
    )
