"""A user's LightningModule as a callback: its hooks, and the state of its Metric objects."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dragon_exp.data.datamodule import overrides
from dragon_exp.errors import RunError
from dragon_exp.hardware.devices import host_copy
from dragon_exp.lightning_internals import load_metric_state, metric_state
from dragon_exp.parallel.base import Strategy
from dragon_exp.tasks.module.log import metrics_of
from dragon_exp.tasks.module.task import ModuleTask
from dragon_exp.training.callbacks.custom import HOOKS, UNUSED_HOOKS
from dragon_exp.training.module import STATE_PREFIX

# `setup` has been called before the optimizer was built.
CALLED_HOOKS = [
    x for x in HOOKS if hasattr(LightningModule, x) and x not in (*UNUSED_HOOKS, "setup")
]
_AFTER_VALIDATION = ("on_validation_epoch_end", "on_validation_end")


class ModuleHooks(Callback):
    """Has only the hooks that the module has, since some cost time."""

    state_key = "ModuleHooks"

    def __init__(self, task: ModuleTask, model: Any) -> None:
        self.task, self.model = task, model
        for name in CALLED_HOOKS:
            if overrides(model, name):
                setattr(self, name, self._caller(name))

    def _caller(self, name: str) -> Callable[..., None]:
        @wraps(getattr(type(self.model), name))
        def call(trainer: Trainer, module: Any, *args: Any, **keywords: Any) -> None:
            def run(model: Any) -> Any:
                return self.task.call_hook(model, name, module.log, *args, *keywords.values())

            if name.endswith("_checkpoint"):
                _with_own_names(args[0], lambda: run(self.model))
            elif name in _AFTER_VALIDATION:
                if not module.owes_validation:  # one that was cut short runs again
                    _with_whole_weights(module.strategy, run)
            elif run(self.model) == -1 and name == "on_train_batch_start":
                raise RunError(
                    "on_train_batch_start returned -1, but a run cannot skip the rest of an epoch. "
                    "To end the run, set self.trainer.should_stop."
                )

        return call


def _with_whole_weights(strategy: Strategy, hook: Callable[[Any], None]) -> None:
    """Let the hook run the model under FSDP too, as for samples. Hooks have no autocast."""
    strategy.run_model(torch.autocast(strategy.root_device.type, enabled=False)(hook))


def _with_own_names(checkpoint: dict[str, Any], hook: Callable[[], None]) -> None:
    """Run a checkpoint hook with the weights named as in the user's module."""
    weights = checkpoint["state_dict"]
    checkpoint["state_dict"] = {name.removeprefix(STATE_PREFIX): x for name, x in weights.items()}
    own = {name.removeprefix(STATE_PREFIX) for name in weights if name.startswith(STATE_PREFIX)}
    hook()
    changed = checkpoint.get("state_dict", {})
    checkpoint["state_dict"] = {STATE_PREFIX * (k in own) + k: x for k, x in changed.items()}


class MetricStates(Callback):
    """Resets the logged Metric objects for each epoch, and checkpoints every rank's."""

    state_key = "MetricStates"

    def __init__(self, task: ModuleTask, strategy: Strategy) -> None:
        self.logs = (task.training_log, task.validation_log)
        self.model, self.ranks = strategy.objective.model, strategy.ranks

    def on_train_epoch_start(self, *_: Any) -> None:
        self.logs[0].reset(self.model)

    def on_validation_start(self, *_: Any) -> None:
        self.logs[1].reset(self.model)

    def state_dict(self) -> dict[str, Any]:
        states = {path: metric_state(metric) for path, metric in metrics_of(self.model).items()}
        if not states:
            return {}
        by_rank = self.ranks.all_gather(tree_map_only(Tensor, host_copy, states))
        return {"by_rank": by_rank, "logs": [log.state_dict() for log in self.logs]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """With fewer ranks than before, a rank merges several states, if the Metric allows it."""
        for log, state in zip(self.logs, state_dict["logs"], strict=True):
            log.load_state_dict(state)
        mine = state_dict["by_rank"][self.ranks.rank :: self.ranks.world]
        for path, metric in metrics_of(self.model).items():
            for index, state in enumerate(each[path] for each in mine if path in each):
                target = metric.clone() if index else metric
                load_metric_state(target, state)
                if index:
                    with suppress(RuntimeError):  # MaxMetric and others with `full_state_update`
                        metric.merge_state(target)
