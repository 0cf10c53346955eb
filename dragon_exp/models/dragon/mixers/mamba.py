"""What the three Mambas share. They read v alone, and give one output for all of Dragon's heads.

We write u, k, r and `skip` for the papers' x, B, C and D. E is the inner width, M the state size,
J the Mamba's own heads, P their size and G the groups of heads that share k and r.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.kernels.layer import wide
from dragon_exp.models.dragon.mixers.base import Mixer
from dragon_exp.models.dragon.mixers.config import MambaConfig
from dragon_exp.models.dragon.mixers.documents import ONE, Documents


class MambaMixer(Mixer):
    matrices: tuple[str, ...] = ("w_in", "w_out")
    w_in: nn.Parameter

    def __init__(self, n_embd: int, n_head: int, n_neurons: int, sizes: MambaConfig) -> None:
        super().__init__(n_embd, n_head, n_neurons)
        self.width, self.state_size = sizes.expand * n_embd, sizes.state_size
        self.heads, self.groups = sizes.heads(n_embd), sizes.groups
        self.w_out = matrix(self.width, n_embd)

    def inputs(self, x: Tensor, v: Tensor, layer: Any) -> tuple[Tensor]:
        """v · w_in, [B, T, channels]. Decays and phases are made from it, so it is kept wide."""
        return ((v[:, 0] @ self.w_in).to(wide(v.dtype)),)

    def output(self, y: Tensor) -> Tensor:
        """From [B, T, E] to [B, 1, T, D]."""
        return (y @ self.w_out)[:, None]

    def by_head(self, u: Tensor) -> Tensor:
        """From [B, T, J · size] to [B, J, T, size]."""
        return u.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def by_group(self, k: Tensor) -> Tensor:
        """From [B, T, G · M] to [B, J, T, M], where adjacent heads share their group's values."""
        groups = k.unflatten(-1, (self.groups, 1, -1))
        return (
            groups.expand(-1, -1, -1, self.heads // self.groups, -1).flatten(2, 3).transpose(1, 2)
        )

    def memory_shape(self) -> dict[str, int]:
        size = self.width // self.heads
        return {"mamba_head": self.heads, "state": self.state_size, "channel": size}


class CausalConv(nn.Module):
    """silu of a convolution over each channel's last four inputs, three of which it carries."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, 4) / 2)
        self.bias = nn.Parameter(torch.zeros(channels))
        self.state_shape = {"token": 3, "channel": channels}

    def forward(self, y: Tensor, kept: Tensor, documents: Documents = ONE) -> tuple[Tensor, Tensor]:
        """y is [B, T, channels], and `kept` the three inputs before it."""
        length, inputs = y.shape[1], torch.cat([kept, y], 1)
        taps = [self.weight[:, i] * inputs[:, i : i + length] for i in range(4)]
        kept = inputs[:, length:]
        if documents.starts is not None:
            index = F.pad(documents.starts[:, 0].cumsum(1), (0, 0, 3, 0))  # each input's document
            taps = [tap * (index[:, i : i + length] == index[:, 3:]) for i, tap in enumerate(taps)]
            kept = kept * (index[:, length:] == index[:, -1:])
        return F.silu(sum(taps, self.bias)), kept


def matrix(inputs: int, outputs: int) -> nn.Parameter:
    # With Dragon's 0.02, mamba1's output would start below the eps of the norm that follows.
    return nn.Parameter(torch.randn(inputs, outputs) / math.sqrt(inputs))


def step_bias(size: int) -> nn.Parameter:
    """Biases whose softplus, the step Δ, is log-uniform from 0.001 to 0.1."""
    steps = torch.empty(size).uniform_(math.log(1e-3), math.log(1e-1)).exp()
    return nn.Parameter(steps.expm1().log())


def rms(y: Tensor) -> Tensor:
    return F.rms_norm(y, y.shape[-1:], eps=1e-5)
