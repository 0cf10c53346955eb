"""The checkpoint as `on_save_checkpoint` and `on_load_checkpoint` see it: Lightning's dict."""

from typing import Any

from torch import Tensor

from dragon_exp.checkpoint.tensors import Reader
from dragon_exp.errors import RunError
from dragon_exp.step.capture import has_hook
from dragon_exp.training.callback_host import callbacks_of
from dragon_exp.training.module import STATE_PREFIX, Experiment


def call_save_hooks(
    module: Experiment, states: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Tensor] | None]:
    """Returns the dict without the weights, and the weights if a hook has replaced any."""
    trainer, held = module.trainer, module.strategy.held_weights()
    weights = {STATE_PREFIX + name: tensor.detach() for name, tensor in held.items()}
    checkpoint: dict[str, Any] = {
        "epoch": trainer.current_epoch,
        "global_step": module.step,
        "state_dict": dict(weights),
        "callbacks": states,
    }
    for callback in callbacks_of(trainer):
        callback.on_save_checkpoint(trainer, module, checkpoint)
    rest = dict(checkpoint.get("state_dict", {}))
    checkpoint["state_dict"] = rest
    chosen = {key: rest.pop(key, tensor) for key, tensor in weights.items()}
    for key, tensor in chosen.items():
        if getattr(tensor, "shape", None) != weights[key].shape:
            raise RunError(f"on_save_checkpoint has changed the shape of {key} in the state_dict.")
    is_replaced = any(chosen[key] is not tensor for key, tensor in weights.items())
    if not module.strategy.ranks.all_max([is_replaced])[0]:
        return checkpoint, None
    return checkpoint, {key.removeprefix(STATE_PREFIX): x for key, x in chosen.items()}


def call_load_hooks(module: Experiment, stored: dict[str, Any], reader: Reader) -> None:
    """`stored` is the dict that `call_save_hooks` returned."""
    trainer, strategy = module.trainer, module.strategy
    callbacks = [each for each in callbacks_of(trainer) if has_hook(each, "on_load_checkpoint")]
    if not callbacks:
        return
    weights = stored.setdefault("state_dict", {})
    for name in strategy.held_weights():
        whole, owner = reader.read("model", name), strategy.first_name(name)
        is_parameter = owner in strategy.parameters
        weights[STATE_PREFIX + name] = strategy.part(owner, whole) if is_parameter else whole
    for callback in callbacks:
        callback.on_load_checkpoint(trainer, module, stored)
