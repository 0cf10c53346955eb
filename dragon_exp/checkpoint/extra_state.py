"""Tasks' and callbacks' state as JSON beside tensors, so that nothing is pickled."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dragon_exp.errors import RunError
from dragon_exp.hardware.devices import host_copy


def pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON. Its tensors are copied into `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = host_copy(value)
        return {"tensor": key}
    if isinstance(value, Mapping):
        return {"dict": [[pack(k, tensors), pack(v, tensors)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [pack(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, int | float | str):
        return value
    raise RunError(
        f"A state_dict holds a {type(value).__name__}. A checkpoint takes only tensors, numbers, "
        "text, lists and dicts."
    )


def unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": key}:
            return tensors[key]
        case {"dict": pairs}:
            return {unpack(k, tensors): unpack(v, tensors) for k, v in pairs}
        case {"tuple": items}:
            return tuple(unpack(items, tensors))
        case list():
            return [unpack(item, tensors) for item in value]
    return value
