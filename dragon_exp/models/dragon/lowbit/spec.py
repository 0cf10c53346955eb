"""The low-bit spec: each tensor's format, and the bytes that it takes."""

from typing import Any, cast

from torch import nn

from dragon_exp.config.schema import Config
from dragon_exp.models.contracts import Stateful
from dragon_exp.models.dragon.lowbit.config import MATRICES
from dragon_exp.models.dragon.lowbit.packing import packed_bytes
from dragon_exp.models.dragon.lowbit.state_codec import pack_state


def describe_lowbit(config: Config, model: nn.Module) -> dict[str, Any] | None:
    """Formats, and bytes over all ranks. `model` may be on the meta device."""
    if (quant := config.model.quant) is None:
        return None
    master = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    packed = master | {name: packed_bytes(config.model, name) for name in quant.formats}
    layers = cast(Stateful, model).initial_state(1).layers
    parts = [part for layer in layers for part in pack_state(layer, quant.state)]
    return {
        "weights": {
            name: {
                "format": quant.formats.get(name, "none"),
                "master_bytes": master[name],
                "packed_bytes": packed[name],
            }
            for name in master
            if name.rpartition(".")[2] in MATRICES
        },
        **{key: getattr(quant, key) for key in ("scale", "activations", "saved", "state")},
        "master_bytes": sum(master.values()),
        "packed_bytes": sum(packed.values()),
        "state_bytes_per_row": sum(part.nbytes for part in parts),
    }
