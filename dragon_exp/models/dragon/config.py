"""Checks of `model.residual` and its keys."""

from typing import TYPE_CHECKING

from dragon_exp.data.config import DragonConfig
from dragon_exp.errors import UsageError

if TYPE_CHECKING:
    from dragon_exp.config.schema import Config


def check(config: "Config") -> None:
    model = config.model
    if not isinstance(model, DragonConfig):
        return
    if model.residual == "plain":
        for key in ("layers_per_block", "residual_heads"):
            if getattr(model, key) != getattr(DragonConfig(), key):
                raise UsageError(f"model.{key} needs model.residual=block_attention.")
    elif model.n_embd % model.residual_heads:
        raise UsageError(
            f"model.n_embd ({model.n_embd}) must be a multiple of model.residual_heads "
            f"({model.residual_heads}). Change either."
        )
    elif model.layers_per_block > model.n_layer:
        raise UsageError(
            f"With model.layers_per_block={model.layers_per_block}, no layer would read a "
            f"finished block. Lower it to model.n_layer ({model.n_layer}) or less."
        )
