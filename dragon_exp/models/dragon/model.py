"""The Dragon Hatchling (BDH) model of Kosowski et al., arXiv 2509.26507.

This file has the parameters and the equations. Edit or override them, and every way of running the
model follows. B is rows, T tokens, D the width, H heads and n the neurons of a head.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.kernels.embedding import Embedding
from dragon_exp.models.dragon.layer import Layer
from dragon_exp.models.dragon.lowbit.config import QuantConfig
from dragon_exp.models.dragon.mixers.base import LayerState
from dragon_exp.models.dragon.stack import Stack

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x).square(),
    "gelu": F.gelu,
    "silu": F.silu,
}
NORMS: dict[str, Callable[..., Tensor]] = {"layer": F.layer_norm, "rms": F.rms_norm}


class Dragon(Stack):
    """The arguments are the keys under `model`, and `options` takes those that are not listed.

    `mixer` is a name, or a `Mixer` class or other function of `(n_embd, n_head, n_neurons)`.
    """

    def __init__(
        self,
        vocab_size: int,
        n_layer: int,
        n_embd: int,
        n_head: int,
        n_neurons: int,
        dropout: float = 0.0,
        executor: str = "auto",
        decay: str = "none",
        decay_slopes: Sequence[float] | None = None,
        quant: QuantConfig | None = None,
        **options: Any,
    ) -> None:
        options |= {"n_layer": n_layer, "n_embd": n_embd, "n_head": n_head, "n_neurons": n_neurons}
        options |= {"dropout": dropout, "executor": executor, "quant": quant or QuantConfig()}
        super().__init__(**options, decay=decay, decay_slopes=decay_slopes)
        std, n = self.options.init_std, self.head_size

        self.embed = Embedding(vocab_size, n_embd)
        nn.init.normal_(self.embed.weight, std=std)
        for owner in self.weight_sets():  # by default just the model: all layers share one set
            owner.encoder = nn.Parameter(torch.randn(n_head, n_embd, n) * std)
            owner.encoder_v = nn.Parameter(torch.randn(n_head, n_embd, n) * std)
            owner.decoder = nn.Parameter(torch.randn(n_neurons, n_embd) * std)
        self.lm_head = nn.Parameter(torch.randn(n_embd, vocab_size) * std)
        self._finish(Dragon)

    def read(self, tokens: Tensor) -> Tensor:
        """The stream v [B, T, D] that the first layer reads."""
        return self.norm(self.embed(tokens))

    def layer(self, v: Tensor, layer: Layer, state: LayerState = None) -> tuple[Tensor, LayerState]:
        """The stream after one layer, and that layer's state after these tokens."""
        u = self.norm(v) if self.prenorm else v
        x = self.activation(layer.encode(u))  # which neurons fire, [B, H, T, n]
        a, state = layer.mix(x, u, state)  # what they recall of earlier tokens, [B, H, T, D]
        y = self.activation(layer.encode_v(self.norm(a)))
        g = layer.drop(x * y)
        v = v + self.norm(layer.decode(g))
        return v if self.prenorm else self.norm(v), state

    def write(self, v: Tensor, product: Callable[..., Tensor] = torch.matmul) -> Tensor:
        """Logits [B, T, vocab] from the last layer's stream. A run may fuse `product` and loss."""
        return product(self.norm(v) if self.prenorm else v, self.lm_head)

    def activation(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.options.activation](x)

    def norm(self, x: Tensor) -> Tensor:
        """Over the last axis, with no gain or bias."""
        return NORMS[self.options.norm](x, x.shape[-1:], eps=1e-5)
