"""The steps of the written layer with quantized inputs, and with neurons saved as 8-bit codes.

With saved codes, the gradient is the layer's usual one, evaluated at the decoded x and y. This file
gets it from autograd by running each step twice. It is the oracle for `kernels.lowbit.passes`, and
saves no memory.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dragon_exp.kernels import rounding
from dragon_exp.kernels.layer import LowBit
from dragon_exp.kernels.rounding import straight_through
from dragon_exp.models.dragon.layer import Layer
from dragon_exp.models.dragon.mixers.base import LayerState


@dataclass
class LowBitLayer(Layer):
    lowbit: LowBit = field(kw_only=True)
    _coded: dict[str, Tensor] = field(default_factory=dict)  # what `decode` needs of earlier steps

    def encode(self, v: Tensor) -> Tensor:
        return self._project(self.share.enter(v)[:, None], self.encoder)

    def mix(self, x: Tensor, v: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        a, after = super().mix(x, v, state)
        if not self.lowbit.coded:
            return a, after
        self._coded["x"] = straight_through(x, self._recoded(x))
        near_a, near_after = super().mix(self._coded["x"], v, state)
        after = after and near_after and tuple(map(straight_through, near_after, after))
        return straight_through(near_a, a), after

    def encode_v(self, a: Tensor) -> Tensor:
        y = self._project(a, self.encoder_v)
        if self.lowbit.coded:
            self._coded["y"] = y
        return y

    def decode(self, g: Tensor) -> Tensor:
        if self.observe is not None:
            self.observe("g", g)
        levels, coded, largest = self.lowbit
        g = g.transpose(1, 2).flatten(2)
        peak = largest(rounding.row_peaks(g)) * (1 - rounding.NUDGE) if levels else None
        out = self._rounded(g, peak) @ self.decoder
        if coded:
            x, y = self._coded.pop("x"), self.drop(torch.relu(self._coded.pop("y")))
            g = (x * straight_through(y, self._recoded(y * (x > 0)))).transpose(1, 2).flatten(2)
            out = straight_through(self._rounded(g, peak) @ self.decoder, out)
        return self.share.leave(out)

    def _rounded(self, x: Tensor, peak: Tensor | None = None) -> Tensor:
        levels = self.lowbit.levels
        return straight_through(x, rounding.rounded(x, levels, peak)) if levels else x

    def _project(self, inputs: Tensor, matrices: Tensor) -> Tensor:
        """inputs · matrices, with zero wherever the relu that follows would pass only noise."""
        inputs = self._rounded(inputs)
        product = inputs @ matrices
        if not self.lowbit.levels:
            return product
        rows, columns = rounding.noise_floors(inputs, matrices)
        return product * (product >= rows * columns[:, None])

    def _recoded(self, x: Tensor) -> Tensor:
        peaks = rounding.row_peaks(x)
        step = rounding.code_steps(
            self.lowbit.largest(peaks) if self.share.sum_over_head else peaks
        )
        return rounding.from_codes(rounding.to_codes(x, step), step)
