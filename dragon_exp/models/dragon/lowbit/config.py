"""The low-bit keys of a Dragon, under `model.quant`."""

from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import result
from dragon_exp.config.schema import TaskConfig
from dragon_exp.errors import UsageError

WeightFormat = Literal["none", "ternary", "binary", "int8", "int4"]
MATRICES = ("encoder", "encoder_v", "decoder")
MEAN_SCALED = ("ternary", "binary")


@dataclass
class QuantConfig:
    weights: WeightFormat = result("none", "Format of the three shared matrices.")
    encoder: WeightFormat | None = result(None, "This matrix's format; null is `weights`.")
    encoder_v: WeightFormat | None = result(None, "This matrix's format; null is `weights`.")
    decoder: WeightFormat | None = result(None, "This matrix's format; null is `weights`.")
    scale: Literal["tensor", "head"] = result("tensor", "What shares a ternary or binary scale.")
    activations: Literal["none", "int8", "int4"] = result(
        "none", "Format of each projection's input."
    )
    saved: Literal["none", "int8"] = result(
        "none", "Format of the neurons that are kept for the backward pass."
    )
    state: Literal["none", "bf16", "int8"] = result(
        "none", "Format of the state that `task=lm_stream` carries between steps."
    )

    @property
    def formats(self) -> dict[str, str]:
        """The format of each matrix that is quantized."""
        chosen = {name: getattr(self, name) or self.weights for name in MATRICES}
        return {name: kind for name, kind in chosen.items() if kind != "none"}

    @property
    def codes_activations(self) -> bool:
        return self.activations != "none" or self.saved != "none"

    def check(self, task: TaskConfig) -> None:
        if self.scale == "head" and not set(self.formats.values()) & set(MEAN_SCALED):
            raise UsageError(
                "model.quant.scale=head needs model.quant.weights=ternary or binary. "
                "For other formats, set model.quant.scale=tensor."
            )
        if self.weights != "none" and self.weights not in self.formats.values():
            raise UsageError(
                f"model.quant.weights={self.weights} has no effect, since each matrix has a format "
                "of its own. Set it to none."
            )
        if self.state != "none" and not task.carries_state:
            raise UsageError(
                f"model.quant.state compresses the state between steps, and task={task.name} "
                "carries none. Use task=lm_stream, or model.quant.state=none."
            )
