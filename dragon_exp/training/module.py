"""The run's LightningModule: the steps, the validation and the state to checkpoint."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import Callback
from torch import Tensor

from dragon_exp.errors import RunError
from dragon_exp.hardware.devices import to_device
from dragon_exp.lightning_internals import set_global_step
from dragon_exp.optim.build import OwnSchedule, own_schedule
from dragon_exp.parallel.base import Strategy
from dragon_exp.runs.console import log
from dragon_exp.runs.job import Job
from dragon_exp.runs.media import Media
from dragon_exp.runs.rows import Row
from dragon_exp.seeds import derive_seed, seed_generators
from dragon_exp.step.batches import (
    Batches,
    Loader,
    StepReader,
    ValidationBatch,
    passes_of,
    validation_metrics,
)
from dragon_exp.step.capture import StepProgram
from dragon_exp.step.contracts import Preparing
from dragon_exp.step.gradients import MicroBatch, StepResult, Sums, add_up, means
from dragon_exp.step.stepper import Stepper
from dragon_exp.training.callback_host import CallbackHost
from dragon_exp.training.clock import StepClock
from dragon_exp.training.epochs import Epochs
from dragon_exp.training.joined_batch import JoinedBatch
from dragon_exp.training.rates import Rates

STATE_PREFIX = "objective.model."  # of the model's entries in the module's state dict


class Stop(NamedTuple):
    status: Literal["finished", "stopped"]
    reason: str


class Experiment(CallbackHost):
    """The same for every model, task and layout."""

    def __init__(
        self,
        job: Job,
        strategy: Strategy,
        batches: Batches,
        captures: bool,
        custom: Sequence[Callback],
    ) -> None:
        super().__init__(job.config, strategy.objective, custom)
        self.automatic_optimization = False
        self.folder, self.captures = job.folder, captures
        self.groups, self.batches = strategy.groups, batches
        self.reader = StepReader(batches, job.config.trainer.max_steps)
        self.clock = StepClock(self.objective.device)
        self.epochs = Epochs.of_run(job.config, batches.dataset)
        self.rates = Rates(job.config, strategy.optimizer)
        self.program: StepProgram | None = None
        self.stop: Stop | None = None
        self.owes_validation = True  # this step's validation is due and has not run yet
        self.owes_row = False  # `asks_for_row` is set on some rank
        self.media: dict[str, Media] = {}  # this step's pictures and tables, on rank 0
        self.samples: list[Row] = []  # the text that this step has generated, on rank 0
        self.stepper = Stepper(job.config, self.objective)
        self.loss_scale = self.stepper.loss_scale
        self._prepares = isinstance(self.objective.task, Preparing)
        self._unfetched: list[StepResult] = []
        self._warned_of_empty_step = False
        self._validation: list[Sums] = []
        self._validation_rounds = 0
        self._joined: JoinedBatch | None = None
        self._restored_metrics: dict[str, float] = {}

    @staticmethod
    def add_callbacks(strategy: Strategy, custom: Sequence[Callback]) -> list[Callback]:
        """Users' callbacks. A subclass may add its own, which then count as users' callbacks."""
        return list(custom)

    @property
    def row(self) -> dict[str, Any]:
        """This step's metrics so far."""
        return self.metric_log.row

    @property
    def own_schedule(self) -> OwnSchedule | None:
        return own_schedule(self.strategy.optimizer)

    @property
    def schedule_reads_metrics(self) -> bool:
        """Whether a scheduler needs this step's validation, whatever trainer.val_every is."""
        return bool(self.own_schedule and self.own_schedule.monitors(self.step))

    @property
    def writes_row(self) -> bool:
        """Whether this step has a row in metrics.jsonl. A row waits for its step's validation."""
        is_due = self.step % self.config.trainer.log_every == 0 or "val/loss" in self.row
        return (is_due or self.owes_row) and not self.owes_validation

    @property
    def ends_epoch(self) -> bool:
        """Whether the last update was the last of its epoch, or of the run."""
        is_last = self.step >= self.config.trainer.max_steps
        return is_last or self.epochs.at(self.step) > self.epochs.at(self.step - 1)

    @property
    def has_read_validation(self) -> bool:
        return self._validation_rounds == self.batches.validation_rounds

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.strategy.optimizer

    def on_fit_start(self) -> None:
        for name, value in self._restored_metrics.items():
            self.trainer.callback_metrics[name] = torch.tensor(value)
        self._seed_callbacks("between steps")

    def train_dataloader(self) -> Loader:
        """The current epoch. On resume, Lightning counts the batches that are left out as read."""
        epoch = self.epochs.steps(self.trainer.current_epoch)
        steps = range(self.step, min(epoch.stop, self.config.trainer.max_steps))
        return Loader(lambda: map(self.reader.read, steps), len(epoch))

    def val_dataloader(self) -> Loader:
        def until_stopped() -> Iterator[ValidationBatch]:
            return takewhile(lambda _: self.stop is None, self.batches.validation())

        return Loader(until_stopped, self.batches.validation_rounds)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Hooks get a batch as the dataset made it, without our keys and row numbers."""
        if not self.trainer.training:
            self._item = to_device(batch, device)
            return self._item.batch.data
        self._seed_callbacks("batch")
        if self._has_batch_hooks:
            self._joined = JoinedBatch(to_device(batch, device), self.batches.micro_batch_size)
            return self._joined.batch
        # A captured step copies the batch from the host straight into its own input tensors.
        return batch if self.captures and not self._prepares else to_device(batch, device)

    def training_step(self, batches: Sequence[MicroBatch]) -> Tensor:
        optimizer = self.strategy.optimizer
        batches = self._joined.split() if self._joined else batches
        self.rates.before_update(optimizer)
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
        self.rates.after_update(optimizer)
        self._unfetched.append(outcome)
        if self._fetches_each_step:
            self.fetch_step_metrics()
        return outcome.totals[0]

    def _take_step(self, batches: Sequence[MicroBatch]) -> StepResult:
        with self._step_hooks():
            return self.stepper.take(self.strategy, self.step, batches, self._before_update)

    def fetch_step_metrics(self) -> None:
        """Read this step's metrics from the device and log them. Raise if a step has diverged."""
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
        lr, weight_decay = self.rates.scheduled(None, self.step - 1)
        metrics = {"loss": loss, "lr": lr, "grad_norm": norm, "weight_decay": weight_decay}
        if not count:
            del metrics["loss"]
        for name, group in self.config.groups.items():
            if group.lr_scale != 1 or group.schedule is not None:
                metrics[f"lr/{name}"] = self.rates.scheduled(name, self.step - 1)[0]
        sums = self.strategy.sum_metrics(unfetched[-1].metrics)
        metrics |= self.rates.changed | means(sums, count)
        self.metric_log.record(self.trainer, {f"train/{k}": x for k, x in metrics.items()})

    def on_validation_start(self) -> None:
        self._validation, self._validation_rounds = [], 0

    def validation_step(self, batch: Any) -> Tensor | None:
        """Returns the batch's mean loss, on the ranks that compute it."""
        item = self._item
        if not self._validation_rounds:  # after callbacks have put averaged weights in place
            self.strategy.share_buffers()
        seed_generators(derive_seed("validation", item.first_row))
        sums = self.strategy.evaluate(item.batch)
        self._validation_rounds += 1
        if self.has_read_validation:
            self.strategy.release()  # so that callbacks find the parameters that are trained
        if sums is not None and item.rows:
            sums = item.by_part(sums)
            self._validation = [add_up([*self._validation, sums], self.objective.device)]
        return None if sums is None else sums.loss / sums.size

    def finish_validation(self) -> None:
        """Log the means, ahead of callbacks' `on_validation_epoch_end`."""
        loss, size, metrics = add_up(self._validation, self.objective.device)
        total, count = self.strategy.sum_over_world(torch.stack([loss, size])).tolist()
        if not math.isfinite(total):
            raise diverged(self.step, f"the validation loss is {total}")
        if not count:
            raise RunError(
                "The validation set has no target that is not masked, so it has no loss. Give it "
                "more rows."
            )
        sums = self.strategy.sum_metrics(metrics)
        results = validation_metrics(total, count, sums, self.batches.dataset)
        self.metric_log.record(self.trainer, results)
        self.metric_log.record_reduced(self.trainer, self.metric_log.over_validation)
        self.owes_validation = False

    def finish_epoch(self) -> None:
        """Log the epoch's metrics, ahead of callbacks' `on_train_epoch_end`."""
        if self._has_callbacks:
            self.fetch_step_metrics()
        self.asks_for_row |= bool(self.metric_log.over_epoch)
        self.metric_log.record_reduced(self.trainer, self.metric_log.over_epoch)

    def show_metrics_to_schedule(self) -> None:
        """Called after callbacks' `on_train_epoch_end`. All ranks follow rank 0's metrics."""
        if self.own_schedule and self.schedule_reads_metrics:
            seen = _numbers(self.trainer.callback_metrics)
            self.own_schedule.observe(self.step, self.strategy.broadcast(self.row | seen))
            self.rates.move_to(self.step, self.strategy.optimizer)

    def start_row(self) -> None:
        self.metric_log.row, self.media, self.samples = {}, {}, []
        self.asks_for_row = self.owes_row = False
        self._seed_callbacks("between steps")

    def progress_state(self) -> dict[str, Any]:
        """The state to checkpoint: whatever cannot be computed from the config and the step."""
        task, stop = self.objective.task, self.stop
        ended_early = stop and stop.status == "finished" and stop.reason != "max_steps"
        # Lightning forgets the metrics of its sanity check, which is step 0's validation.
        seen = self.trainer.callback_metrics if self._has_callbacks and self.step else {}
        return {
            "callback_metrics": _numbers(seen),
            "over_epoch": self.metric_log.over_epoch,
            "owes_row": self.owes_row and self.owes_validation,
            "ended_by": stop.reason if stop and ended_early else None,
            "loss_scale": self.loss_scale.value,
            "row": self.row if self.owes_validation else {},
            "schedule": self.own_schedule and self.own_schedule.observed,
            "task": task.state_dict() if hasattr(task, "state_dict") else None,
        }

    def load_progress(self, step: int, owes_validation: bool, state: dict[str, Any]) -> None:
        self.step, self.owes_validation = step, owes_validation
        self.loss_scale.value, self.metric_log.row = state["loss_scale"], state["row"]
        # Version 0.1 saved none of these three.
        self._restored_metrics = state.get("callback_metrics", {})
        self.metric_log.over_epoch = state.get("over_epoch", {})
        self.asks_for_row = state.get("owes_row", False)
        self.stop = Stop("finished", state["ended_by"]) if state["ended_by"] else None
        if self.own_schedule:
            self.own_schedule.observed = state["schedule"]
        if hasattr(self.objective.task, "load_state_dict"):
            self.objective.task.load_state_dict(state["task"])


def _numbers(metrics: dict[str, Tensor]) -> dict[str, float]:
    return {name: float(x) for name, x in metrics.items() if x.numel() == 1}


def diverged(step: int, what: str) -> RunError:
    return RunError(
        f"Training diverged: at step {step} {what}, which is not finite. Earlier checkpoints are "
        "kept. Try a lower optimizer.lr, or optimizer.clip_norm=1."
    )
