"""Changes that researchers make to a Dragon or a GPT, sound and unsound."""

import torch
import torch.nn.functional as F
from torch import nn

from dragon_exp import GPT, Dragon, Mixer


class Halved(Dragon):
    def layer(self, v, layer, state=None):
        after, state = super().layer(v, layer, state)
        return (v + after) / 2, state


class LearnedNorm(Dragon):
    def __init__(self, **keys):
        super().__init__(**keys)
        self.norm = nn.RMSNorm(self.n_embd)
        self.decoder.data.mul_(0).add_(0.25)


class Noisy(Dragon):
    def activation(self, x):
        return F.dropout(x.relu(), 0.5, self.training)


class Tied(Dragon):
    def write(self, v):
        return v @ (self.lm_head + self.embed.weight.T)


class OwnForward(Dragon):
    def forward(self, tokens):
        return super().forward(tokens) / 2


class Convolved(Dragon):
    """It reads the token before, outside the mixer, behind a gate that starts closed."""

    def __init__(self, **keys):
        super().__init__(**keys)
        self.gate = nn.Parameter(torch.zeros(self.n_embd))

    def layer(self, v, layer, state=None):
        return super().layer(v + self.gate * F.pad(v, (0, 0, 1, -1)), layer, state)


class Skipping(Dragon):
    def read(self, tokens):
        self.embedded = super().read(tokens)
        return self.embedded

    def layer(self, v, layer, state=None):
        return super().layer(v + self.embedded, layer, state)


class Bare(Dragon):
    def layer(self, v, layer, state=None):
        x = layer.encode(v).relu()
        a, state = layer.mix(x, v, state)
        return self.norm(v + a.mean(1)), state


class Picky(Dragon):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, 1, 8, 1, 8)


class FixedLength(Dragon):
    def read(self, tokens):
        return super().read(tokens) + torch.zeros(16, 1)


class Sum(Mixer):
    """It has no chunked form, and its two tensors trade places."""

    def state_shapes(self):
        return {name: {"head": 1, "token": 1, "embd": self.n_embd} for name in ("even", "odd")}

    def token(self, state, x, v):
        return state[0] - state[1], (state[1], state[0] + v)


class WrongChunk(Sum):
    def chunk(self, state, x, v):
        return v.cumsum(-2), state


class BiasedGpt(GPT):
    def __init__(self, bias=0.5, **keys):
        super().__init__(**keys)
        self.bias = nn.Parameter(torch.full((keys["n_embd"],), bias))

    def write(self, x):
        return super().write(x + self.bias)
