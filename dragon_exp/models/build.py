"""The model that a config names, with its initial weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dragon_exp.config.fields import Custom, Node, keys_of
from dragon_exp.config.instantiate import instantiate
from dragon_exp.config.model import DragonConfig
from dragon_exp.errors import UsageError
from dragon_exp.models.contracts import Initialized
from dragon_exp.models.dragon import Dragon
from dragon_exp.models.gpt import GPT
from dragon_exp.seeds import derive_seed, seed_generators


def construct(config: Node, vocab_size: int | None, seed: int = 0) -> nn.Module:
    seed_generators(derive_seed("model", seed))
    if isinstance(config, Custom):
        model = instantiate(config, "model", vocab_size=vocab_size)
        if not isinstance(model, nn.Module):
            raise UsageError(f"model._target_={config._target_} is not a torch.nn.Module.")
        return model
    if vocab_size is None:
        raise UsageError(f"The model {config.name} reads tokens. Give your dataset a vocab_size.")
    kind = Dragon if isinstance(config, DragonConfig) else GPT
    return kind(vocab_size, **{key: getattr(config, key) for key in keys_of(config)})


def outline(config: Node, vocab_size: int | None) -> nn.Module:
    """The model for its names and shapes. A built-in one allocates nothing."""
    with torch.device("cpu" if isinstance(config, Custom) else "meta"):
        return construct(config, vocab_size)


def build_model(config: Node, vocab_size: int | None, seed: int) -> nn.Module:
    """A new model on the CPU."""
    model = construct(config, vocab_size, seed)
    if isinstance(model, Initialized):
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(derive_seed("weights", seed, name))
            parameter.data.copy_(model.initial_value(name, generator))
    return model


def check_weights(model: nn.Module, shapes: Mapping[str, torch.Size], source: object) -> None:
    """Refuse stored weights that are not exactly this model's."""
    wanted = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name in {**wanted, **shapes}:
        if wanted.get(name) != shapes.get(name):
            there, here = (list(s[name]) if name in s else "absent" for s in (shapes, wanted))
            raise UsageError(
                f"The weights of {source} do not fit this model: {name} is {there} there and "
                f"{here} here. Use the source's model and tokenizer."
            )


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    check_weights(model, {name: tensor.shape for name, tensor in weights.items()}, source)
    model.load_state_dict(weights)
