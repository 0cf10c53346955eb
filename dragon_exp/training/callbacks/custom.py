"""Lightning's callbacks and users' own: build them, and refuse those that cannot work in a run."""

from collections import Counter
from collections.abc import Sequence

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from torch import nn

from dragon_exp.config.custom import Custom
from dragon_exp.config.instantiate import instantiate, load_target
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.step.capture import has_hook
from dragon_exp.training.callbacks.averaging import use_shards
from dragon_exp.training.callbacks.config import EarlyStoppingConfig

HOOKS = [name for name in vars(Callback) if name.startswith("on_") or name in ("setup", "teardown")]
# As in any `Trainer.fit`, these are never called.
UNUSED_HOOKS = [name for name in HOOKS if name.startswith(("on_test_", "on_predict_"))]
# DeepSpeed's engine runs the passes and the update itself, and keeps the weights in flat slices.
_NOT_ON_DEEPSPEED = (
    "on_before_backward",
    "on_before_zero_grad",
    "on_save_checkpoint",
    "on_load_checkpoint",
)
_NEED_A_LOGGER = (
    callbacks.LearningRateMonitor,
    callbacks.DeviceStatsMonitor,
    callbacks.ThroughputMonitor,
)

# Each with its subclasses: why it is refused, and what to use instead.
REFUSED: dict[type[Callback], str] = {
    callbacks.Checkpoint: (
        "writes checkpoints that a run cannot continue from. Use the checkpoint.* keys."
    ),
    callbacks.StochasticWeightAveraging: (
        "puts its average in place only after the last validation and checkpoint. Use "
        "callbacks=swa, or lightning.pytorch.callbacks.EMAWeightAveraging."
    ),
    callbacks.BaseFinetuning: (
        "adds parameters to the optimizer in mid-run, which a sharded model cannot follow. Use "
        "groups.NAME.freeze_until and groups.NAME.lr_scale."
    ),
    callbacks.GradientAccumulationScheduler: (
        "has nothing to schedule, since a batch is a whole step. Use data.batch_size and "
        "data.micro_batch_size."
    ),
    callbacks.BatchSizeFinder: (
        "would make the result depend on the machine. Use data.micro_batch_size=auto."
    ),
    callbacks.LearningRateFinder: (
        "would train at a rate that the config does not record. Use a sweep: "
        "-m optimizer.lr=1e-4,1e-3,1e-2."
    ),
    callbacks.ModelPruning: (
        "renames parameters in mid-run, which checkpoints and layouts know by name. Use "
        "torch.nn.utils.prune in your model's constructor, or on dragon_exp.load(RUN).model."
    ),
    callbacks.SpikeDetection: (
        "cannot load the state that it saves, so its run could not continue. A loss that is not "
        "finite already ends a run. Use EarlyStopping's divergence_threshold for a high one."
    ),
    callbacks.BasePredictionWriter: (
        "acts only in Trainer.predict, which a run never calls. Use `generate`, or "
        "dragon_exp.load(RUN).model."
    ),
}


def custom_callbacks(config: Config) -> list[Callback]:
    """The callbacks that the config names by `_target_`."""
    built = {}
    for name, node in config.callbacks.items():
        if isinstance(node, Custom):
            key = f"callbacks.{name}"
            target, _ = load_target(node, key)
            if isinstance(target, type):  # its keys do not matter then
                _refuse_class(key, target)
            built[key] = instantiate(node, key)
    return admitted(built, config)


def admitted(built: dict[str, Callback], config: Config) -> list[Callback]:
    """The callbacks, ready to run. The keys of `built` name them in a refusal."""
    for key, callback in built.items():
        _refuse_class(key, type(callback))
        _check_hooks(key, callback, config)
        if isinstance(callback, _NEED_A_LOGGER) and not config.logger.implementation:
            raise UsageError(f"{key} writes to the logger, and logger=none. Choose a logger.")
    _check_together(built, config)
    for callback in built.values():
        if isinstance(callback, callbacks.WeightAveraging):
            use_shards(callback)
        if isinstance(callback, callbacks.ModelSummary):
            _summarize_the_model(callback)
    return list(built.values())


def _refuse_class(key: str, cls: type) -> None:
    if not issubclass(cls, Callback):
        is_old = any(base.__module__.startswith("pytorch_lightning.") for base in cls.__mro__)
        advice = " Import it from lightning.pytorch, not pytorch_lightning." if is_old else ""
        raise UsageError(f"{key} is not a lightning.pytorch.Callback.{advice}")
    for refused, reason in REFUSED.items():
        if issubclass(cls, refused):
            raise UsageError(f"{key}: {cls.__name__} {reason}")


def _check_hooks(key: str, callback: Callback, config: Config) -> None:
    hooks, layout = [name for name in HOOKS if has_hook(callback, name)], config.parallel
    if set(hooks) & set(UNUSED_HOOKS) and set(hooks) <= {*UNUSED_HOOKS, "setup", "teardown"}:
        raise UsageError(
            f"{key} acts only in Trainer.test or Trainer.predict, which a run never calls. Use "
            "the on_validation_* hooks, or `eval --data`."
        )
    lacking = _NOT_ON_DEEPSPEED if layout.uses_deepspeed else ()
    for hook in hooks:
        if hook in lacking or (layout.is_pipeline and hook == "on_before_backward"):
            raise UsageError(
                f"{key} has {hook}, which parallel={layout.name} cannot call. Use parallel=fsdp "
                "or ddp."
            )


def _check_together(built: dict[str, Callback], config: Config) -> None:
    def keys(kind: type) -> list[str]:
        return [key for key, callback in built.items() if isinstance(callback, kind)]

    averages = [node.key_in(config) for node in config.callbacks.values() if node.averages]
    _keep_one(averages + keys(callbacks.WeightAveraging), "average the weights")
    _keep_one(keys(callbacks.ProgressBar), "are progress bars")
    stoppers = [node for node in config.callbacks.values() if isinstance(node, EarlyStoppingConfig)]
    for monitor in (node.monitor for node in stoppers):  # their state is saved under its name
        alike = [node.key_in(config) for node in stoppers if node.monitor == monitor]
        _keep_one(alike, f"monitor {monitor}")
    saved = {key: each.state_key for key, each in built.items() if has_hook(each, "state_dict")}
    for state_key, count in Counter(saved.values()).items():
        if count > 1:
            names = " and ".join(key for key, each in saved.items() if each == state_key)
            raise UsageError(
                f"{names} would save their state under the same name, {state_key}. Give their "
                "class a state_key that differs between them."
            )


def _keep_one(keys: Sequence[str], what: str) -> None:
    if len(keys) > 1:
        raise UsageError(f"{keys[0]} and {keys[1]} both {what}. Keep one.")


def _summarize_the_model(summary: callbacks.ModelSummary) -> None:
    """Have its `max_depth` count from the model, and not from the modules that hold the model."""
    summarize = summary.on_fit_start

    def on_fit_start(trainer: Trainer, pl_module: LightningModule) -> None:
        model, shown = pl_module.model, LightningModule()
        assert isinstance(model, nn.Module)
        for name, part in (*model.named_children(), *model.named_parameters(recurse=False)):
            setattr(shown, name, part)
        summarize(trainer, model if isinstance(model, LightningModule) else shown)

    summary.on_fit_start = on_fit_start  # type: ignore[method-assign]
