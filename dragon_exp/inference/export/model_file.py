"""The Python file that an exported model brings: its own source, and a class for transformers."""

import inspect
import json
from dataclasses import asdict, is_dataclass
from typing import Any

from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import keys_of
from dragon_exp.config.instantiate import load_target
from dragon_exp.config.schema import ModelConfig
from dragon_exp.errors import UsageError
from dragon_exp.inference.export.one_module import Symbol, one_module

_CAUSAL_LM, _EXECUTORS = "dragon_exp.inference.export.causal_lm", "dragon_exp.kernels.executors"
_DRAGON, _NOTHING = "dragon_exp.models.dragon", Symbol(_CAUSAL_LM, "nothing")
# With these replaced, nothing leads to the fast executors.
_REPLACED = {
    Symbol(_EXECUTORS, "choose_executor"): Symbol(_CAUSAL_LM, "always_as_written"),
    Symbol(_EXECUTORS, "fast_executor"): _NOTHING,
    Symbol(f"{_DRAGON}.recognition", "is_edited"): _NOTHING,
    Symbol(f"{_DRAGON}.precompile", "compile_kernels"): _NOTHING,
    Symbol(f"{_DRAGON}.deferred", "DeferredWrites"): _NOTHING,
}
CONFIG_CLASS, MODEL_CLASS = "DragonExpConfig", "DragonExpForCausalLM"
_ENTRY = '''"""A model that was trained with dragon_exp. It needs only torch and transformers.

The export gathered this file from the source that trains the model. The model is `{name}`, and
the class for transformers is at the end. Annotations may name types that were left out.
"""

from functools import partial

import {causal_lm} as causal_lm
{imports}


class {config_class}(causal_lm.CausalLMConfig):
    pass


class {model_class}(causal_lm.CausalLM):
    config_class = {config_class}

    @staticmethod
    def build(options):
        options = dict(options)
{conversions}        return model.{name}(**options)
'''


def model_source(config: ModelConfig, vocab_size: int | None) -> tuple[str, dict[str, Any]]:
    """The file's text, and the `options` that its config needs."""
    if isinstance(config, Custom):
        target, arguments = _own_code(config, "model")
    else:
        target, arguments = config.load(), {}
    options = {key: getattr(config, key) for key in keys_of(config)} | arguments
    if keys_of(config) or "vocab_size" in inspect.signature(target).parameters:
        options = {"vocab_size": vocab_size} | options
    modules, conversions = {"model": target.__module__}, ""
    for key in keys_of(config):
        if isinstance(value := options[key], Custom):
            kind, options[key] = _own_code(value, f"model.{key}")
            call = f"partial({key}.{kind.__qualname__}, "
        elif is_dataclass(value) and not isinstance(value, type):
            kind, options[key] = type(value), asdict(value)
            call = f"{key}.{kind.__qualname__}("
        else:
            continue
        modules[key] = kind.__module__
        conversions += f'        options["{key}"] = {call}**options["{key}"])\n'
    entry = _ENTRY.format(
        name=target.__qualname__,
        causal_lm=_CAUSAL_LM,
        imports="\n".join(f"import {module} as {key}" for key, module in modules.items()),
        config_class=CONFIG_CLASS,
        model_class=MODEL_CLASS,
        conversions=conversions,
    )
    try:
        return one_module(entry, _REPLACED), options
    except UsageError as error:
        raise UsageError(f"Cannot gather the model's code into one file: {error}.") from None


def _own_code(node: Custom, key: str) -> tuple[Any, dict[str, Any]]:
    target, arguments = load_target(node, key)
    if "<" in getattr(target, "__qualname__", "<") or target.__module__ == "__main__":
        raise UsageError(
            f"--format hf cannot copy {key}._target_={node._target_}. It must be a class or a "
            "function at the top level of a module that is not the running script."
        )
    for name, value in arguments.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UsageError(
                f"--format hf cannot write {key}.{name} into config.json, since it is an object. "
                "Use --format safetensors."
            ) from None
    is_named = node.name != Custom.name and not keys_of(node)
    if is_named and "name" in inspect.signature(target).parameters:
        arguments["name"] = node.name
    return target, arguments
