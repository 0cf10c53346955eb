"""The model that a config names, with its initial weights."""

import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, cast

import hydra.utils
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import keys_of
from dragon_exp.config.instantiate import instantiate, load_target
from dragon_exp.config.schema import ModelConfig
from dragon_exp.errors import UsageError
from dragon_exp.models.base import StagedModel
from dragon_exp.models.contracts import Initialized, Pretrained
from dragon_exp.models.rehearsal import Findings, rehearse
from dragon_exp.runs.console import log
from dragon_exp.seeds import derive_seed, restoring_generators, seed_generators

Values = Callable[[str], Tensor]  # a whole parameter on the CPU, by its name
_REHEARSED: dict[object, Findings] = {}


class Weights(NamedTuple):
    """A stored state dict, whose tensors need not be in memory."""

    source: object  # for messages
    shapes: Mapping[str, torch.Size]
    read: Values

    @classmethod
    def of(cls, source: object, tensors: Mapping[str, Tensor]) -> "Weights":
        return cls(source, {name: x.shape for name, x in tensors.items()}, tensors.__getitem__)

    def read_all(self) -> dict[str, Tensor]:
        return {name: self.read(name) for name in self.shapes}


def construct(config: ModelConfig, vocab_size: int | None, seed: int = 0) -> nn.Module:
    """The model as its constructor leaves it. A changed Dragon or GPT has been rehearsed."""
    seed_generators(derive_seed("model", seed))
    model = _construct(config, vocab_size)
    if isinstance(model, StagedModel) and not model.is_stock and vocab_size:
        key = repr((config, vocab_size)), type(model), type(getattr(model, "mixer", None))
        if key not in _REHEARSED:
            _REHEARSED[key] = _rehearsed(config, vocab_size)
        model.withdrawn, model.draws = _REHEARSED[key]
    return model


def _construct(config: ModelConfig, vocab_size: int | None) -> nn.Module:
    keys = {key: getattr(config, key) for key in keys_of(config)}
    # A key such as model.mixer may name a user's class too.
    keys |= {
        k: partial(instantiate, v, f"model.{k}") for k, v in keys.items() if isinstance(v, Custom)
    }
    if keys and config.reads_tokens and vocab_size is None:
        raise UsageError(f"The model {config.name} reads tokens. Give your dataset a vocab_size.")
    if not isinstance(config, Custom):
        kind: Callable[..., nn.Module] = config.load()
        return kind(vocab_size, **keys) if config.reads_tokens else kind(**keys)
    if keys:  # it started from a built-in model's preset
        return _subclass(config, vocab_size, keys)
    model = instantiate(config, "model", vocab_size=vocab_size)
    if not isinstance(model, nn.Module):
        raise UsageError(f"model._target_={config._target_} is not a torch.nn.Module.")
    return model


def _subclass(config: Custom, vocab_size: int | None, keys: dict[str, Any]) -> nn.Module:
    stock, (target, own) = config.load(), load_target(config, "model")
    if not (isinstance(target, type) and issubclass(target, stock)):
        raise UsageError(
            f"model._target_={config._target_} is set on the built-in {config.name}, and is not a "
            f"subclass of dragon_exp.{stock.__name__}. Make it one, or start from model=custom."
        )
    try:
        call = inspect.signature(target).bind(vocab_size=vocab_size, **keys, **own)
    except TypeError as error:
        raise UsageError(
            f"The keys of model do not fit {config._target_}: {error}. Its constructor should take "
            "**keys, and pass them to super().__init__."
        ) from None
    return cast(nn.Module, target(*call.args, **call.kwargs))


def _rehearsed(config: ModelConfig, vocab_size: int) -> Findings:
    def run() -> Findings:
        seed_generators(0)
        with torch.no_grad():
            return rehearse(config, partial(_construct, vocab_size=vocab_size), vocab_size)

    try:
        # A new thread is outside the caller's meta device and fake tensors.
        with restoring_generators(), ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        if isinstance(error, UsageError):
            raise
        log.warning(
            f"The model's own code does not run on a few tokens on the CPU ({error}). So nothing "
            "has checked that its stages and its state agree with its forward."
        )
        return Findings({}, draws=True)


def meta_model(config: ModelConfig, vocab_size: int | None, seed: int = 0) -> nn.Module:
    """The model, for its names and shapes. It is on meta if it offers `initial_value`."""
    model = _on_meta(config, vocab_size, seed)
    return construct(config, vocab_size, seed) if model is None else model


def _on_meta(config: ModelConfig, vocab_size: int | None, seed: int) -> nn.Module | None:
    """The model on meta; None if a user's class lacks `initial_value` or cannot be built there."""
    if not config.has_own_code:
        with torch.device("meta"):
            return construct(config, vocab_size, seed)
    with suppress(ImportError, ValueError, RuntimeError):  # a real error is raised again on the CPU
        target = getattr(config, "_target_", None)
        if target is None or hasattr(hydra.utils.get_object(target), "initial_value"):
            with torch.device("meta"):
                return construct(config, vocab_size, seed)
    return None


def build_model(config: ModelConfig, vocab_size: int | None, seed: int) -> nn.Module:
    """A new model on the CPU."""
    model = construct(config, vocab_size, seed)
    if isinstance(model, Initialized):
        for name, parameter in model.named_parameters():
            parameter.data.copy_(_initial_value(model, seed, name))
    if isinstance(model, Pretrained):
        cast(nn.Module, model).load_state_dict(model.initial_buffers(), strict=False)
    return model


def weight_generator(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed("weights", seed, name))


def _initial_value(model: Initialized, seed: int, name: str) -> Tensor:
    return model.initial_value(name, weight_generator(seed, name))


def start_model(
    config: ModelConfig, vocab_size: int | None, seed: int, stored: Weights | None = None
) -> tuple[nn.Module, Values | None]:
    """A run's model, new or with the `stored` weights.

    If possible the model stays on meta, and comes with a function that gives each parameter's
    values. Otherwise it is on the CPU, and that function is None.
    """
    model = _on_meta(config, vocab_size, seed)
    if model is None or not isinstance(model, Initialized) or _has_other_meta_tensors(model):
        model = build_model(config, vocab_size, seed)
        if stored is not None:
            load_weights(model, stored)
        return model, None
    values = _initial_values(config, vocab_size, seed) if stored is None else stored.read
    if stored is not None:
        check_weights(model, stored.shapes, stored.source)
        rest = stored.shapes.keys() - dict(model.named_parameters(remove_duplicate=False)).keys()
        model.load_state_dict({name: stored.read(name) for name in rest}, strict=False)
    elif isinstance(model, Pretrained):
        model.load_state_dict(model.initial_buffers(), strict=False)
    for name, parameter in model.named_parameters():
        if not parameter.is_meta:  # the constructor named a device for it
            parameter.data.copy_(values(name))
    return model, values


def _initial_values(config: ModelConfig, vocab_size: int | None, seed: int) -> Values:
    unsplit = meta_model(config, vocab_size, seed)  # a layout splits the run's own model
    whole = cache(partial(build_model, config, vocab_size, seed))

    def values(name: str) -> Tensor:
        value = _initial_value(cast(Initialized, unsplit), seed, name).detach()
        if value.is_meta:  # `initial_value` derived it from the constructor's values
            return whole().get_parameter(name).detach()
        return value.expand(unsplit.get_parameter(name).shape)

    return values


def _has_other_meta_tensors(model: nn.Module) -> bool:
    """Whether the model has meta tensors other than parameters, which nothing would fill."""
    others = tree_leaves([vars(module) for module in model.modules()])
    return any(
        isinstance(x, Tensor) and not isinstance(x, nn.Parameter) and x.is_meta for x in others
    )


def check_weights(model: nn.Module, shapes: Mapping[str, torch.Size], source: object) -> None:
    """Refuse stored weights that are not exactly this model's."""
    wanted = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name in {**wanted, **shapes}:
        if wanted.get(name) != shapes.get(name):
            there, here = (
                (list(s[name]) or "a scalar") if name in s else "absent" for s in (shapes, wanted)
            )
            raise UsageError(
                f"The weights of {source} do not fit this model: {name} is {there} there and "
                f"{here} here. Use the source's model and tokenizer."
            )


def load_weights(model: nn.Module, stored: Weights) -> None:
    check_weights(model, stored.shapes, stored.source)
    model.load_state_dict(stored.read_all())
