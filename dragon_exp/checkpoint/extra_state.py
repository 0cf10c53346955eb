"""Tasks' and callbacks' state as JSON beside tensors, so that nothing is pickled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dragon_exp.errors import RunError
from dragon_exp.hardware.devices import host_copy
from dragon_exp.parallel.base import Strategy


def pack(value: Any, tensors: dict[str, Tensor], strategy: Strategy) -> Any:
    """`value` as JSON. Its tensors are copied into `tensors`, and sharded ones are gathered."""
    if isinstance(value, DTensor):
        name = _parameter_like(value, strategy)
        return pack(strategy.whole(name, value.detach()), tensors, strategy) | {"like": name}
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = host_copy(value)
        return {"tensor": key}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"numpy": pack(torch.from_numpy(np.array(value)), tensors, strategy)}
    if isinstance(value, Mapping):
        return {"dict": [pack(list(pair), tensors, strategy) for pair in value.items()]}
    if isinstance(value, list | tuple):
        items = [pack(item, tensors, strategy) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, int | float | str):
        return value
    raise RunError(
        f"A state_dict holds a {type(value).__name__}. A checkpoint takes only tensors, numbers, "
        "NumPy arrays, text, lists and dicts."
    )


def unpack(value: Any, tensors: Mapping[str, Tensor], strategy: Strategy) -> Any:
    match value:
        case {"tensor": key, "like": name} if name in strategy.parameters:
            return strategy.part(name, tensors[key])
        case {"tensor": key}:
            return tensors[key]
        case {"numpy": tensor}:
            return unpack(tensor, tensors, strategy).numpy()[()]  # a scalar, if it has no axis
        case {"dict": pairs}:
            return dict(unpack(pairs, tensors, strategy))
        case {"tuple": items}:
            return tuple(unpack(items, tensors, strategy))
        case list():
            return [unpack(item, tensors, strategy) for item in value]
    return value


def _parameter_like(tensor: DTensor, strategy: Strategy) -> str:
    """The name of a parameter that is sharded as `tensor` is."""
    form = (tensor.shape, tensor.placements)
    for name, parameter in strategy.parameters.items():
        if (parameter.shape, getattr(parameter, "placements", None)) == form:
            return name
    raise RunError(
        f"A state_dict holds a DTensor of shape {list(tensor.shape)}, which is not sharded like "
        "any parameter. Save its full_tensor()."
    )
