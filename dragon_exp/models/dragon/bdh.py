"""To and from the state dict of the BDH authors' code (github.com/pathwaycom/bdh)."""

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dragon_exp.config.schema import ModelConfig
from dragon_exp.errors import UsageError
from dragon_exp.kernels.layer import ROTARY_BASE
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.models.dragon.lowbit.packing import effective_weights

_DIMENSIONS = {"embed.weight": 2, "encoder": 3, "encoder_v": 3, "decoder": 2, "lm_head": 2}
_FREQUENCIES = "attn.freqs"
_LAYER_KEYS = (
    *("decay", "residual", "mixer", "shifted_heads", "activation", "norm", "prenorm"),
    *("weight_sets", "rope_base"),
)
DROPOUT = 0.1  # their default


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """The five weights of a file that `torch.save` wrote. No code in the file is run."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError):
        raise UsageError(
            f"{path} is damaged, or holds objects that only unpickling would open. "
            "Save the tensors alone: torch.save(model.state_dict(), FILE)."
        ) from None
    for wrapper in ("model", "state_dict", "model_state_dict"):
        if isinstance(stored, Mapping) and wrapper in stored:
            stored = stored[wrapper]
    items = stored.items() if isinstance(stored, Mapping) else []
    weights = {str(name).removeprefix("_orig_mod."): tensor for name, tensor in items}
    frequencies = weights.pop(_FREQUENCIES, None)
    if {name: getattr(tensor, "ndim", 0) for name, tensor in weights.items()} != _DIMENSIONS:
        raise UsageError(
            f"{path} is not a BDH state dict, which has {', '.join(_DIMENSIONS)}. "
            f"It has {', '.join(list(weights)[:8]) or 'no tensors'}."
        )
    ours = _frequencies(weights["encoder"].shape[2])
    if frequencies is not None and not (
        frequencies.shape == ours.shape and torch.allclose(frequencies.float(), ours, 0.01, 1e-6)
    ):
        raise UsageError(f"{path} was trained with other rotary frequencies than Dragon's.")
    return weights


def sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The model's keys that its weights reveal."""
    heads, width, neurons = weights["encoder"].shape
    return {"n_embd": width, "n_head": heads, "n_neurons": heads * neurons}


def to_state_dict(
    config: ModelConfig, weights: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Their state dict, and the arguments of the `BDHConfig` that loads it."""
    problem = None
    if not isinstance(config, DragonConfig):
        problem = f"is a {config.name} model, not a Dragon"
    elif config.has_own_code:
        problem = "has code of its own"
    elif changed := [key for key in _LAYER_KEYS if config.is_set(key)]:
        problem = f"has model.{changed[0]}={getattr(config, changed[0])}"
    elif config.quant.activations != "none":
        problem = f"has model.quant.activations={config.quant.activations}"
    elif config.n_neurons % config.n_embd:
        problem = "has a model.n_neurons that is no multiple of model.n_embd"
    if problem or not isinstance(config, DragonConfig):
        raise UsageError(
            f"The BDH authors' code cannot express this model, which {problem}. "
            "Use --format safetensors."
        )
    arguments = {key: getattr(config, key) for key in ("n_layer", "n_embd", "n_head", "dropout")}
    arguments["mlp_internal_dim_multiplier"] = config.n_neurons // config.n_embd
    arguments["vocab_size"] = len(weights["embed.weight"])
    frequencies = _frequencies(config.n_neurons // config.n_head)
    return {**effective_weights(config, weights), _FREQUENCIES: frequencies}, arguments


def _frequencies(neurons: int) -> Tensor:
    """The rotary frequency of each neuron of a head, in turns per token."""
    pairs = torch.arange(neurons, dtype=torch.float64) // 2
    return (ROTARY_BASE ** (-2 * pairs / neurons) / math.tau).float().view(1, 1, 1, neurons)
