"""The keys of a Dragon, and what it supports."""

from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import execution, result
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.models.config import SizedModel
from dragon_exp.models.dragon.lowbit.config import QuantConfig


@dataclass
class DragonConfig(SizedModel):
    name: str = "dragon"
    n_neurons: int = result(512, "Neurons over all heads.", least=2, below=2**31)
    decay: Literal["none", "alibi", "learned"] = result("none", "How each head's state fades.")
    decay_slopes: list[float] | None = result(
        None, "A slope for each head, γ = exp(-slope), in place of ALiBi's.", above=0
    )
    executor: Literal["auto", "dense", "recurrent", "chunked", "fused"] = execution(
        "auto", "How the layer is computed."
    )
    residual: Literal["plain", "block_attention"] = result(
        "plain", "What a layer reads: the last one's output, or also a mix of earlier blocks'."
    )
    layers_per_block: int = result(2, "For `block_attention`: entries in a summary.", least=1)
    residual_heads: int = result(4, "For `block_attention`: heads of the mix.", least=1)
    quant: QuantConfig = result(QuantConfig(), "Low-bit options.")

    implementation = "dragon_exp.models.dragon.block_attention.build_dragon"
    title = "a Dragon"
    has_state = is_splittable = has_neurons = shares_layer_weights = True
    state_axes = ("row", "head", "neuron", "embd")

    def neuron_shape(self) -> tuple[int, int]:
        return self.n_head, self.n_neurons // self.n_head

    def flops_per_token(self, vocab_size: int, seq_len: int) -> int:
        d, n = self.n_embd, self.n_neurons
        # The cheaper of two forms: through the causal half of the scores, or through the state.
        attention = min(3 * seq_len * (n + self.n_head * d), 12 * d * n)
        return self.n_layer * (18 * d * n + attention) + self._residual_flops() + 6 * d * vocab_size

    def _residual_flops(self) -> int:
        """Block attention: a key and value per candidate, a mix per layer, a summary per block."""
        if self.residual == "plain":
            return 0
        block = self.layers_per_block
        candidates = sum(sum(divmod(entries, block)) for entries in range(1, self.n_layer + 1))
        return 6 * self.n_embd**2 * (2 * candidates + self.n_layer + self.n_layer // block)

    def check(self, config: Config) -> None:
        self.check_rotary_pairs("n_neurons")
        if self.decay_slopes is not None:
            if self.decay == "none":
                raise UsageError("model.decay_slopes needs model.decay=alibi or learned.")
            if len(self.decay_slopes) != self.n_head:
                raise UsageError(
                    f"model.decay_slopes needs a slope for each of {self.n_head} heads."
                )
        self._check_residual()
        self.quant.check(config.task)

    def _check_residual(self) -> None:
        if self.residual == "plain":
            for key in ("layers_per_block", "residual_heads"):
                if getattr(self, key) != getattr(DragonConfig(), key):
                    raise UsageError(f"model.{key} needs model.residual=block_attention.")
        elif self.n_embd % self.residual_heads:
            raise UsageError(
                f"model.n_embd ({self.n_embd}) must be a multiple of model.residual_heads "
                f"({self.residual_heads}). Change either."
            )
        elif self.layers_per_block > self.n_layer:
            raise UsageError(
                f"With model.layers_per_block={self.layers_per_block}, no layer would read a "
                f"finished block. Lower it to model.n_layer ({self.n_layer}) or less."
            )


CHOICES = [DragonConfig]
