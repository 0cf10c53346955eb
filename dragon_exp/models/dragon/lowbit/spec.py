"""The low-bit spec: each tensor's format, and the bytes that it takes."""

from typing import Any, cast

from torch import nn

from dragon_exp.config.schema import Config
from dragon_exp.data.config import DragonConfig
from dragon_exp.data.contracts import Dataset
from dragon_exp.models.contracts import Stateful
from dragon_exp.models.dragon.lowbit.config import MATRICES, QuantConfig
from dragon_exp.models.dragon.lowbit.packing import packed_bytes
from dragon_exp.models.dragon.lowbit.state_codec import pack_state
from dragon_exp.config.layout import Layout


def describe_lowbit(config: Config, model: nn.Module) -> dict[str, Any] | None:
    """Formats, and bytes over all ranks. `model` may be on the meta device."""
    if not isinstance(config.model, DragonConfig):
        return None
    quant = config.model.quant
    master = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    packed = master | {name: packed_bytes(config.model, name) for name in quant.formats}
    layers = cast(Stateful, model).initial_state(1).layers
    parts = pack_state(layers[0], quant.state)
    return {
        "weights": {
            name: {
                "format": quant.formats.get(name, "none"),
                "master_bytes": master[name],
                "packed_bytes": packed[name],
            }
            for name in MATRICES
        },
        **{key: getattr(quant, key) for key in ("scale", "activations", "saved", "state")},
        "master_bytes": sum(master.values()),
        "packed_bytes": sum(packed.values()),
        "state_bytes_per_row": len(layers) * sum(part.nbytes for part in parts),
    }


def lowbit_spec(
    config: Config, layout: Layout, model: nn.Module, dataset: Dataset
) -> dict[str, Any] | None:
    """With what a rank saves for one micro-batch, if anything is quantized: that takes a trace."""
    spec = describe_lowbit(config, model)
    if spec is None or cast(DragonConfig, config.model).quant == QuantConfig():
        return spec
    from dragon_exp.tracing.saved_tensors import saved_tensors

    inventory = saved_tensors(config, layout, dataset)
    kept = (entry["bytes"] for entry in inventory or [] if entry["fate"] == "kept")
    return spec | {"saved_bytes": None if inventory is None else sum(kept), "inventory": inventory}
