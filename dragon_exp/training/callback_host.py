"""What Lightning's and users' callbacks expect of the module that they are given."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from dragon_exp.config.schema import Config
from dragon_exp.errors import RunError
from dragon_exp.lightning_internals import running_hook
from dragon_exp.parallel.base import Strategy
from dragon_exp.seeds import derive_seed, seed_generators
from dragon_exp.step.batches import ValidationBatch
from dragon_exp.step.capture import STEP_HOOKS, has_hook
from dragon_exp.step.objective import Objective
from dragon_exp.training.metric_log import MetricLog, loggable, reduced

_VALIDATION_BATCH_HOOKS = ("on_validation_batch_start", "on_validation_batch_end")
_TRAIN_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


class CallbackHost(LightningModule):
    """Callbacks read `step` (completed updates), `model` and `config`, and may `log`."""

    _item: ValidationBatch  # the batch that is being validated

    def __init__(self, config: Config, objective: Objective, custom: Sequence[Callback]) -> None:
        """`custom` are users' callbacks. Work for a hook is skipped if none of them has it."""
        super().__init__()
        self.config, self.objective = config, objective
        self.step = 0
        self.metric_log = MetricLog()
        self.asks_for_row = False  # this rank has logged a value of the whole epoch
        self._hooks = {name for name in STEP_HOOKS for each in custom if has_hook(each, name)}
        self._has_batch_hooks = any(
            has_hook(each, name) for name in _TRAIN_BATCH_HOOKS for each in custom
        )
        self._has_callbacks = bool(custom)
        # A user's hook may read the step's metrics. Lightning's and ours do not, so need not wait.
        self._fetches_each_step = any(
            has_hook(each, "on_train_batch_end")
            and not each.on_train_batch_end.__module__.startswith(("lightning.", "dragon_exp."))
            for each in custom
        )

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
    def strategy(self) -> Strategy:
        """Not an attribute, so that a callback can deep-copy the module without process groups."""
        return cast(Strategy, self.trainer.strategy)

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
        """Lightning's `log`, into this step's row. It has rank 0's value, unless `sync_dist`."""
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

    def _seed_callbacks(self, when: str) -> None:
        """Reseed, so that callbacks draw the same random numbers after a resume."""
        if self._has_callbacks:
            stream = self.strategy.rng_stream[0]
            seed_generators(derive_seed("callbacks", when, self.config.seed, self.step, stream))

    @contextmanager
    def _step_hooks(self) -> Iterator[None]:
        """Call the hooks inside a step. Lightning cannot, since it does not run the passes."""
        with ExitStack() as hooks:
            if "on_before_backward" in self._hooks:
                hook = self.objective.register_forward_hook(self._before_backward, prepend=True)
                hooks.enter_context(hook)
            if "on_before_zero_grad" in self._hooks:
                hooks.enter_context(self.strategy.optimizer.register_step_post_hook(self._stepped))
            yield

    def _before_backward(self, _: nn.Module, __: Any, sums: tuple[Any, ...]) -> tuple[Any, ...]:
        """Hooks get a pass's mean loss. If they change it in place, the gradients follow."""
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
        for callback in callbacks_of(self.trainer):
            getattr(callback, name)(self.trainer, self, *args)
