"""A Dragon's state in generation, with the latest writes kept beside ρ: see `kernels/recent.py`."""

from typing import Any

import torch
from torch import Tensor

from dragon_exp.kernels.layer import product_dtype
from dragon_exp.kernels.recent import Recent, fold_, new_recent
from dragon_exp.models.contracts import State

ROOM = 32  # tokens that may wait
LEAST_STATE = 2**20  # a smaller ρ costs less to write than the bookkeeping does


class DeferredWrites:
    """`model` is the Dragon, and `layers` the tensors of `state`, by layer."""

    def __init__(self, model: Any, state: State, layers: list[tuple[Tensor, ...]]) -> None:
        self._model, self._state, self._layers = model, state, layers
        self._recent: list[Recent] = []
        self._waiting = 0  # the host's copy of `_count`
        self._count = torch.zeros(1, dtype=torch.long, device=layers[0][0].device)

    def make_room(self) -> None:
        if not self._recent:  # only now is autocast on
            dtype = product_dtype(self._layers[0][0])
            self._recent = [new_recent(rho, self._count, ROOM, dtype) for rho, *_ in self._layers]
        if self._waiting == ROOM:
            self.flush()
        if not self._waiting:
            for (_, *last_q), recent in zip(self._layers, self._recent, strict=True):
                if last_q:
                    recent.queries[:, :, 0] = last_q[0][..., 0]
        self._waiting += 1

    def advance_(self, token: Tensor) -> Tensor:
        logits = self._model.advance_(token, self._state, self._recent)
        self._count += 1
        return logits

    def flush(self) -> None:
        if not self._waiting:
            return
        options = self._model.options
        decays = options.mixer == "gated" or options.decay != "none"
        for state, recent in zip(self._layers, self._recent, strict=True):
            fold_(state, recent, self._waiting, options.shifted_heads, decays)
        self._waiting = 0
        self._count.zero_()
