"""The LightningModule: the same for every model, task and layout."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any, Literal, NamedTuple, cast

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn

from dragon_exp.errors import RunError
from dragon_exp.hardware.devices import to_device
from dragon_exp.lightning_internals import running_hook, set_global_step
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
from dragon_exp.step.capture import StepProgram, has_hook
from dragon_exp.step.contracts import Preparing
from dragon_exp.step.gradients import MicroBatch, StepResult, Sums, add_up, means
from dragon_exp.step.stepper import Stepper
from dragon_exp.training.clock import StepClock
from dragon_exp.training.epochs import Epochs
from dragon_exp.training.joined_batch import JoinedBatch
from dragon_exp.training.metric_log import MetricLog, loggable, reduced
from dragon_exp.training.rates import Rates

STATE_PREFIX = "objective.model."  # of the model's entries in the module's state dict
_VALIDATION_BATCH_HOOKS = ("on_validation_batch_start", "on_validation_batch_end")
_TRAIN_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_COSTLY_HOOKS = (*_TRAIN_BATCH_HOOKS, "on_before_backward", "on_before_zero_grad")
_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")


class Stop(NamedTuple):
    status: Literal["finished", "stopped"]
    reason: str


class Experiment(LightningModule):
    """Callbacks read `step` (completed updates), `model` and `config`, and may `log`."""

    def __init__(
        self,
        job: Job,
        strategy: Strategy,
        batches: Batches,
        captures: bool,
        custom: Sequence[Callback],
    ) -> None:
        """`custom` are users' callbacks. Work that only a hook needs is done only if one has it."""
        super().__init__()
        self.automatic_optimization = False
        self.config, self.folder, self.captures = job.config, job.folder, captures
        self.objective, self.groups, self.batches = strategy.objective, strategy.groups, batches
        self.reader = StepReader(batches, job.config.trainer.max_steps)
        self.clock = StepClock(self.objective.device)
        self.epochs = Epochs.of_run(job.config, batches.dataset)
        self.rates = Rates(job.config, strategy.optimizer)
        self.program: StepProgram | None = None
        self.step = 0
        self.stop: Stop | None = None
        self.owes_validation = True  # this step's validation is due and has not run yet
        self.asks_for_row = False  # this rank has logged a value of the whole epoch
        self.owes_row = False  # any rank has
        self.metric_log = MetricLog()
        self.media: dict[str, Media] = {}  # this step's pictures and tables, on rank 0
        self.samples: list[Row] = []  # the text that this step has generated, on rank 0
        self.stepper = Stepper(job.config, self.objective)
        self.loss_scale = self.stepper.loss_scale
        self._prepares = isinstance(self.objective.task, Preparing)
        self._unfetched: list[StepResult] = []
        self._warned_of_empty_step = False
        self._validation: list[Sums] = []
        self._validation_rounds = 0
        self._hooks = {name for name in _COSTLY_HOOKS for each in custom if has_hook(each, name)}
        self._has_callbacks = bool(custom)
        # Lightning's own callbacks read no metric there, so they need not wait for the device.
        self._fetches_each_step = any(
            has_hook(each, "on_train_batch_end")
            and not each.on_train_batch_end.__module__.startswith(("lightning.", "dragon_exp."))
            for each in custom
        )
        self._joined: JoinedBatch | None = None
        self._restored_metrics: dict[str, float] = {}

    @staticmethod
    def add_callbacks(strategy: Strategy, custom: Sequence[Callback]) -> list[Callback]:
        """Users' callbacks, with those that must be treated like them."""
        return list(custom)

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning stores each hook's name on the module. nn.Module's checks would slow that down.
        if value is None or isinstance(value, str):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """Callbacks expect the model's own attributes, as in `module.backbone`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            objective = vars(self).get("_modules", {}).get("objective")
            if name.startswith("_") or objective is None or not hasattr(objective.model, name):
                raise
            return getattr(objective.model, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """For callbacks: the model's output, in eval mode and without gradients."""
        if (parallel := self.config.parallel).is_pipeline:
            raise RunError(
                f"A callback calls the module, but no rank of parallel={parallel.name} has the "
                "whole model. Use parallel=fsdp or ddp."
            )
        return self.strategy.run_model(lambda model: model(*args, **kwargs))

    @property
    def model(self) -> nn.Module:
        return self.objective.model

    @property
    def hparams(self) -> Any:
        return getattr(self.model, "hparams", super().hparams)

    @property
    def row(self) -> dict[str, Any]:
        """This step's metrics so far."""
        return self.metric_log.row

    @property
    def strategy(self) -> Strategy:
        """Not an attribute, so that a callback can deep-copy the module without process groups."""
        return cast(Strategy, self.trainer.strategy)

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
            self._item: ValidationBatch = to_device(batch, device)
            return self._item.batch.data
        self._seed_callbacks("batch")
        if self._hooks.intersection(_TRAIN_BATCH_HOOKS):
            self._joined = JoinedBatch(to_device(batch, device), self.batches.micro_batch_size)
            return self._joined.batch
        # A captured step copies the batch from the host straight into its own input tensors.
        return batch if self.captures and not self._prepares else to_device(batch, device)

    def _seed_callbacks(self, when: str) -> None:
        """So that their random draws are the same after a resume."""
        if self._has_callbacks:
            stream = self.strategy.rng_stream[0]
            seed_generators(derive_seed("callbacks", when, self.config.seed, self.step, stream))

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
        with ExitStack() as hooks:
            if "on_before_backward" in self._hooks:
                hook = self.objective.register_forward_hook(self._before_backward, prepend=True)
                hooks.enter_context(hook)
            if "on_before_zero_grad" in self._hooks:
                hooks.enter_context(self.strategy.optimizer.register_step_post_hook(self._stepped))
            return self.stepper.take(self.strategy, self.step, batches, self._before_update)

    def _before_backward(self, _: nn.Module, __: Any, sums: tuple[Any, ...]) -> tuple[Any, ...]:
        """Hooks get a pass's mean loss, and the pass goes backward through what they leave."""
        loss, count, metrics = sums
        divisor = count.masked_fill(count == 0, 1)
        self._call_hook("on_before_backward", mean := loss / divisor)
        return mean * divisor, count, metrics

    def _before_update(self) -> None:
        self._call_hook("on_after_backward")
        self._call_hook("on_before_optimizer_step", self.strategy.optimizer)

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._call_hook("on_before_zero_grad", optimizer)

    def _call_hook(self, name: str, *args: Any) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            getattr(callback, name)(self.trainer, self, *args)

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
            seen = {k: float(x) for k, x in self.trainer.callback_metrics.items() if x.numel() == 1}
            self.own_schedule.observe(self.step, self.strategy.broadcast(self.row | seen))
            self.rates.move_to(self.step, self.strategy.optimizer)

    def start_row(self) -> None:
        self.metric_log.row, self.media, self.samples = {}, {}, []
        self.asks_for_row = self.owes_row = False
        self._seed_callbacks("between steps")

    def log(  # type: ignore[override]
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        *,
        sync_dist: bool = False,
        batch_size: int | None = None,
        **_: Any,
    ) -> None:
        """Lightning's `log`, into this step's row. Without `sync_dist`, that has rank 0's value."""
        hook, metrics, value = running_hook(self), self.metric_log, loggable(name, value)
        validates, rows = hook in _VALIDATION_BATCH_HOOKS, float(batch_size or 1)
        if validates:
            rows = self._item.rows and (batch_size or self._item.rows)
        if validates or hook in (*_TRAIN_BATCH_HOOKS, "training_step"):
            on_step = not validates if on_step is None else on_step
            on_epoch = validates if on_epoch is None else on_epoch
        else:
            on_step, on_epoch = True, False
        of_step, of_epoch = (
            (f"{name}_step", f"{name}_epoch") if on_step and on_epoch else [name] * 2
        )
        if prog_bar:
            metrics.on_bar |= {of_step, of_epoch}
        if logger is False:
            metrics.unwritten |= {of_step, of_epoch}
        if sync_dist:
            value, rows = reduced(reduce_fx, self.strategy.ranks.all_gather((float(value), rows)))
        if on_epoch:
            over = metrics.over_validation if validates else metrics.over_epoch
            so_far = over.get(of_epoch, (0.0, 0.0))
            over[of_epoch] = reduced(reduce_fx, [so_far, (float(value), rows)])
        if on_step:
            metrics.record(self.trainer, {of_step: value})
            self.asks_for_row |= hook in _EPOCH_HOOKS and logger is not False

    def progress_state(self) -> dict[str, Any]:
        """The state to checkpoint: whatever cannot be computed from the config and the step."""
        task, stop = self.objective.task, self.stop
        ended_early = stop and stop.status == "finished" and stop.reason != "max_steps"
        # Lightning forgets the metrics of its sanity check, which is step 0's validation.
        seen = self.trainer.callback_metrics if self._has_callbacks and self.step else {}
        return {
            "callback_metrics": {k: float(x) for k, x in seen.items() if x.numel() == 1},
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


def diverged(step: int, what: str) -> RunError:
    return RunError(
        f"Training diverged: at step {step} {what}, which is not finite. Earlier checkpoints are "
        "kept. Try a lower optimizer.lr, or optimizer.clip_norm=1."
    )
