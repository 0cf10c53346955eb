"""Import and call a user's own class, named by `_target_`."""

import inspect
import logging
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

from dragon_exp.config.compose import escaped
from dragon_exp.config.custom import Custom
from dragon_exp.errors import UsageError

# Hydra would print its own message about a target that fails to load, before ours.
logging.getLogger("hydra.utils").addHandler(logging.NullHandler())


def load_target(node: Custom, key: str) -> tuple[Any, dict[str, Any]]:
    """What `_target_` names, and the node's own keys with nested targets built."""
    try:
        target = hydra.utils.get_object(node._target_)
        nested = hydra.utils.instantiate(escaped(node.arguments), _convert_="all")
    except (ImportError, ValueError, InstantiationException) as error:
        cause = error.__cause__ or error
        problem = f"Cannot load {key}._target_={node._target_}: {cause}."
        raise UsageError(f"{problem} {_advice(cause)}") from None
    return target, nested


def _advice(error: BaseException) -> str:
    """How to fix a failed import: correct a line of the module, or put it on the path."""
    frames = traceback.extract_tb(error.__traceback__)
    if found := next((frame for frame in frames if frame.name == "<module>"), None):
        return f"Correct {found.filename}, line {found.lineno}."
    if isinstance(error, SyntaxError):  # which says where
        return "Correct it."
    return "It must be importable from the current folder, --config-dir or PYTHONPATH."


def instantiate(node: Custom, key: str, *args: Any, **offered: Any) -> Any:
    """Call the target with the node's keys, and each of `offered` that it has a parameter for."""
    return bind(node, key, *args, **offered)()


def bind(node: Custom, key: str, *args: Any, **offered: Any) -> Callable[[], Any]:
    """Check the arguments of `instantiate`'s call, and return that call without making it."""
    offered["name"] = None if node.name == Custom.name else node.name
    target, nested = load_target(node, key)
    try:
        signature = inspect.signature(target)
        wanted = {k: v for k, v in offered.items() if k in signature.parameters and v is not None}
        call = signature.bind(*args, **wanted | nested)
    except TypeError as error:
        raise UsageError(f"The keys of {key} do not fit {node._target_}: {error}.") from None
    return partial(target, *call.args, **call.kwargs)
