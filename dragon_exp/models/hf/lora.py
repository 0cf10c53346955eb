"""Low-rank adapters (Hu et al., arXiv 2106.09685), through peft."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dragon_exp.errors import UsageError, suggest
from dragon_exp.models.hf.config import LoraConfig

ALL_LINEAR = "all-linear"


def add_adapters(model: Any, keys: LoraConfig, modules: Mapping[str, str]) -> None:
    """Add adapters in place, and freeze the rest. `modules` gives other names for some modules."""
    import peft

    assert keys.rank
    trained = [each for name in keys.also_train for each in _find(model, name, modules)]
    whole = [parameter for module in trained for parameter in module.parameters()]
    config = peft.LoraConfig(
        r=keys.rank,
        lora_alpha=keys.alpha or keys.rank,
        lora_dropout=keys.dropout,
        target_modules=_targets(model, keys.targets),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2 by itself
        peft.inject_adapter_in_model(config, model)
    for parameter in whole:
        parameter.requires_grad_()


def _targets(model: Any, targets: list[str]) -> list[str] | str | None:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as CHOSEN

    if not targets:
        return None if model.config.model_type in CHOSEN else ALL_LINEAR
    if targets == [ALL_LINEAR]:
        return ALL_LINEAR
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for name in targets:  # peft ignores a name that matches nothing, if another name matches
        for module in _find(model, name, {}, "targets"):
            if any(uses[id(p)] > 1 for p in module.parameters()):
                raise UsageError(
                    f"The weights of {name} are tied to another module's, so an adapter could not "
                    "be merged into them. Move it from model.lora.targets to model.lora.also_train."
                )
    return targets


def _find(
    model: nn.Module, name: str, others: Mapping[str, str], key: str = "also_train"
) -> list[nn.Module]:
    """The modules whose dotted names end in `name`, which is peft's rule."""
    modules, ending = dict(model.named_modules()), f".{others.get(name, name)}"
    if found := [module for path, module in modules.items() if f".{path}".endswith(ending)]:
        return found
    leaves = (path for path, module in modules.items() if [*module.parameters(recurse=False)])
    names = sorted({path.rpartition(".")[2] for path in leaves})
    raise UsageError(
        f"model.lora.{key} has {name}, which matches no module.{suggest(name, names)} "
        f"The modules: {', '.join(names)}."
    )


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def plain_name(name: str) -> str:
    """A tensor's name in the model without adapters."""
    return name.replace(".base_layer", "")


def initial_adapter(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """peft's distributions. One factor is zero, so a new adapter changes nothing."""
    if ".lora_A." in name:
        return (2 * torch.rand(shape, generator=generator, device="cpu") - 1) / shape[1] ** 0.5
    if ".lora_embedding_B." in name:
        return torch.randn(shape, generator=generator, device="cpu")
    return torch.zeros(shape, device="cpu")


def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """Merge the adapters into the model's weights, and return the state dict without them."""
    if any(map(is_adapter, model.state_dict())):
        from peft.tuners.tuners_utils import BaseTunerLayer

        for module in model.modules():
            if isinstance(module, BaseTunerLayer):
                module.merge()
    return {plain_name(k): x for k, x in model.state_dict().items() if not is_adapter(k)}
