"""A Dragon whose layers each learn how much of their output to add to the stream."""

import torch
from torch import nn

from dragon_exp import Dragon


class GatedResidual(Dragon):
    def __init__(self, start=1.0, **keys):
        super().__init__(**keys)
        self.gain = nn.Parameter(torch.full((self.n_layer, self.n_embd), start))

    def layer(self, v, layer, state=None):
        x = self.activation(layer.encode(v))
        a, state = layer.mix(x, v, state)
        y = self.activation(layer.encode_v(self.norm(a)))
        out = self.norm(layer.decode(layer.drop(x * y)))
        return self.norm(v + self.gain[layer.depth] * out), state
