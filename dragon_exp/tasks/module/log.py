"""`self.log` in a module's steps: values are combined over micro-batches and ranks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from dragon_exp.errors import RunError
from dragon_exp.lightning_internals import batch_value, load_metric_state, metric_state
from dragon_exp.training.metric_log import Weighted, loggable, reduced

# The run logs these itself, so a module's values get the suffixes `_step` and `_epoch`.
_RUNS_OWN = ("train/loss", "train/lr", "train/grad_norm", "train/weight_decay")


class Key(NamedTuple):
    """A name in the metrics, and how its values are treated."""

    name: str
    of_epoch: bool
    reduce_fx: str
    prog_bar: bool
    logger: bool


class Entry(NamedTuple):
    key: Key
    value: Tensor | float
    rows: float


@contextmanager
def logging_to(model: nn.Module, log: Callable[..., None]) -> Iterator[None]:
    """Replace `self.log`, which `self.log_dict` calls too, in each LightningModule of `model`."""
    modules = [each for each in model.modules() if hasattr(each, "log_dict")]
    earlier = [vars(each).get("log") for each in modules]
    for each in modules:
        vars(each)["log"] = log
    try:
        yield
    finally:
        for each, was in zip(modules, earlier, strict=True):
            del vars(each)["log"]
            vars(each).update({"log": was} if was else {})


class StageLog:
    """What is logged in training, or in validation."""

    def __init__(self, is_training: bool) -> None:
        self.is_training = is_training
        self.entries: list[Entry] = []
        self.epoch_metrics: dict[Key, str] = {}  # the paths of Metric objects, to compute
        self.used_metrics: set[str] = set()  # and of all that were logged, to reset

    @torch.compiler.disable
    def log(
        self,
        model: nn.Module,
        rows: int,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *,
        batch_size: int | None = None,
        **_: Any,
    ) -> None:
        """Lightning's `log`, for a batch of `rows`. Every value is synced, as with `sync_dist`."""
        on_step = self.is_training if on_step is None else on_step
        on_epoch = not self.is_training if on_epoch is None else on_epoch
        if not self.is_training:  # a validation has one row of metrics
            on_step, on_epoch = on_step and on_epoch, True
        is_forked = (on_step and on_epoch) or name in _RUNS_OWN
        options = (getattr(reduce_fx, "__name__", reduce_fx), prog_bar, logger is not False)
        keys = [Key(name + "_step" * is_forked, False, *options)] * (on_step and self.is_training)
        of_epoch = [Key(name + "_epoch" * is_forked, True, *options)] * on_epoch
        if name == "val/loss":  # the task makes it the run's validation loss
            keys = of_epoch = []
        if isinstance(value, Metric):
            self.epoch_metrics |= dict.fromkeys(of_epoch, self.use(model, name, value))
            value, of_epoch = batch_value(value), []
            if value is None:  # `update` was called, which computes nothing for the batch
                return
        weight = float(batch_size or rows) if rows else 0.0
        self.entries += [Entry(key, scalar(name, value), weight) for key in (*keys, *of_epoch)]

    def use(self, model: nn.Module, name: str, metric: Metric) -> str:
        path = next((path for path, each in metrics_of(model).items() if each is metric), None)
        if path is None:
            raise RunError(f"self.log({name!r}) got a Metric. Make it an attribute of the module.")
        self.used_metrics.add(path)
        return path

    def take(self, gather: Callable[[Any], list[Any]]) -> dict[Key, Weighted]:
        """The entries of all ranks, reduced by key. This rank's are then dropped."""
        entries, self.entries = self.entries, []
        own = _by_key((key, (float(value), rows)) for key, value, rows in entries)
        return _by_key(pair for part in gather(own) for pair in part.items())

    def compute(self, model: nn.Module) -> dict[Key, Weighted]:
        """The epoch's value of each Metric, which gathers its own state from the ranks."""
        metrics = metrics_of(model)
        return {
            key: (float(scalar(key.name, metrics[path].compute())), 1.0)
            for key, path in sorted(self.epoch_metrics.items())
        }

    def reset(self, model: nn.Module) -> None:
        for path, metric in metrics_of(model).items():
            if path in self.used_metrics:
                metric.reset()
        self.entries, self.epoch_metrics, self.used_metrics = [], {}, set()

    def state_dict(self) -> dict[str, Any]:
        return {"compute": list(self.epoch_metrics.items()), "reset": sorted(self.used_metrics)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch_metrics = {Key(*key): path for key, path in state["compute"]}
        self.used_metrics = set(state["reset"])


def _by_key(values: Iterable[tuple[Key, Weighted]]) -> dict[Key, Weighted]:
    found: dict[Key, list[Weighted]] = {}
    for key, value in values:
        found.setdefault(key, []).append(value)
    return {key: reduced(key.reduce_fx, each) for key, each in found.items()}


def scalar(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return loggable(name, value.detach()).reshape(()).clone()
    if isinstance(value, Tensor | str) or not hasattr(value, "__float__"):
        raise RunError(f"self.log({name!r}) takes one number, not {value!r:.80}.")
    return float(value)


def metrics_of(model: nn.Module) -> dict[str, Metric]:
    return {path: each for path, each in model.named_modules() if isinstance(each, Metric)}


def metric_restorer(model: nn.Module) -> Callable[[], None]:
    """A function that gives the model's Metric objects the state that they have now."""
    states = [(metric, metric_state(metric)) for metric in metrics_of(model).values()]

    def restore() -> None:
        for metric, state in states:
            load_metric_state(metric, state)

    return restore


@contextmanager
def leaving_metrics(model: nn.Module) -> Iterator[None]:
    """Undo this block's updates of the model's Metric objects."""
    restore = metric_restorer(model)
    yield
    restore()
