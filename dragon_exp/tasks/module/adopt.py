"""Check a user's LightningModule, give it a Trainer, and call the hooks that precede training."""

from typing import Any

import torch
from torch import Tensor, nn

from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.datamodule import overrides, prepare_data
from dragon_exp.errors import UsageError
from dragon_exp.lightning_internals import set_device
from dragon_exp.seeds import derive_seed, seed_generators
from dragon_exp.tasks.module.log import metrics_of
from dragon_exp.tasks.module.optimizer import configured
from dragon_exp.tasks.module.trainer_view import TrainerView

_ONE_STEP = "The run itself goes backward, clips and steps, on every layout."
_MODES = "Validation runs in eval mode. Set modes in on_validation_start or on_train_batch_start."
# The hooks that a run would not call, each with what to do instead.
REFUSED_HOOKS = {
    "backward": f"{_ONE_STEP} Use on_before_backward or on_after_backward.",
    "optimizer_step": f"{_ONE_STEP} For a warm-up, use schedule=constant schedule.warmup_steps=N.",
    "optimizer_zero_grad": f"{_ONE_STEP} Use on_before_zero_grad.",
    "configure_gradient_clipping": "Set optimizer.clip_norm or optimizer.clip_value.",
    "lr_scheduler_step": "Use a torch LRScheduler, or a function of the step with schedule=custom.",
    "configure_model": "Build the layers in __init__. parallel=fsdp shards them.",
    "configure_sharded_model": "Build the layers in __init__. parallel=fsdp shards them.",
    "configure_callbacks": "Name each callback in the config: callbacks.NAME._target_=CLASS.",
    "on_validation_model_eval": _MODES,
    "on_validation_model_train": _MODES,
    "on_validation_model_zero_grad": "Validation finds no gradients. Remove it.",
    "training_epoch_end": "Lightning 2 replaced it with on_train_epoch_end.",
    "validation_epoch_end": "Lightning 2 replaced it with on_validation_epoch_end.",
}


def adopt(config: Config, model: Any, dataset: Dataset, device: torch.device) -> None:
    """Called on a new model, before its parameters are grouped or distributed."""
    _check(config, model)
    model.trainer = TrainerView(config, model, dataset)
    if config.task.calls_hooks:
        prepare_data(model, config)
        if overrides(model, "setup"):
            _set_up(model, config.seed)
    if config.optimizer.adopts_model:
        # Their gradients would otherwise pile up, and count towards the norm.
        groups = configured(model)[0].param_groups
        optimized = {id(parameter) for group in groups for parameter in group["params"]}
        for parameter in (p for p in model.parameters() if id(p) not in optimized):
            parameter.requires_grad_(False)
    # FSDP moves only parameters and buffers.
    set_device(model, device)
    for metric in metrics_of(model).values():
        metric.to(device)


def _check(config: Config, model: nn.Module) -> None:
    name = type(model).__name__
    needs = [("task", "training_step"), ("optimizer", "configure_optimizers")]
    for group, method in needs:
        is_module = hasattr(model, "automatic_optimization") and overrides(model, method)
        if getattr(config, group).adopts_model and not is_module:
            raise UsageError(
                f"{group}=module needs a LightningModule with {method}, and {name} is none. "
                f"Write that method, or choose another {group}."
            )
    if not model.automatic_optimization:
        raise UsageError(
            f"{name} uses manual optimization. {_ONE_STEP} Remove automatic_optimization = False, "
            "and return the loss from training_step."
        )
    for hook in REFUSED_HOOKS if config.task.calls_hooks else ["lr_scheduler_step"]:
        if overrides(model, hook):
            raise UsageError(f"{name} has {hook}, which a run never calls. {REFUSED_HOOKS[hook]}")


def _set_up(model: Any, seed: int) -> None:
    """`setup` must leave the weights alone, since they may already be a checkpoint's."""
    names = list(model.state_dict())
    has_values = [p for p in model.parameters() if type(p.data) is Tensor and not p.is_meta]
    before = [(p, p.detach().clone()) for p in has_values]  # `plan` traces fake tensors
    seed_generators(derive_seed("setup", seed))
    model.setup(stage="fit")
    if list(model.state_dict()) != names or not all(torch.equal(p, old) for p, old in before):
        raise UsageError(
            f"The setup of {type(model).__name__} changes its layers or weights, which checkpoints "
            "could not follow. Do that in __init__. To compile, use trainer.compile=true."
        )
