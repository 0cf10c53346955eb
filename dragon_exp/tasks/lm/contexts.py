"""What a model remembers while it generates: a state, a cache, or just the tokens."""

from typing import Any

import torch
from torch import Tensor

from dragon_exp.kernels.layer import wide
from dragon_exp.models.contracts import (
    Cached,
    Deferring,
    Replayable,
    State,
    Stateful,
    conventions_of,
    offers,
)

PREFILL = 1024  # prompt tokens read at once


def wide_initial_state(model: Stateful, rows: int) -> State:
    """FSDP may keep the weights in half precision, but the state is a long sum and needs fp32."""
    state = model.initial_state(rows)
    layers = (x.to(wide(x.dtype)) if x.is_floating_point() else x for x in state.layers)
    return state._replace(layers=tuple(layers))


def with_tensor_position(state: State, device: torch.device) -> State:
    """`advance_` updates the position in place. On MPS it stays on the CPU, which has fp64."""
    device = torch.device("cpu") if device.type == "mps" else device
    return state._replace(position=torch.as_tensor(state.position).to(device, copy=True))


class Context:
    """For a model with neither state nor cache, which reads all the tokens again for each one."""

    remembers = False
    in_place = False  # `read_one` writes into fixed tensors, so a CUDA graph can replay it

    def __init__(self, model: Any, rows: int, device: torch.device) -> None:
        self.model, self.rows, self.device = model, rows, device
        self.known: Tensor | None = None  # the tokens that it has read, if the caller records them

    def move_to(self, tokens: Tensor) -> None:
        """Read tokens [B, T] from the start. If they continue `known`, only the rest is read."""
        known, self.known = self.known, None
        if known is not None and known.equal(tokens[:, : known.shape[1]]):
            tokens = tokens[:, known.shape[1] :]
        else:
            self._forget()
        if tokens.shape[1]:
            self._skim(tokens)

    def make_room(self) -> None:
        """Call this before each `read_one`, and before each replay of one."""

    def read_one(self, token: Tensor) -> Tensor:
        """`read` for one token a row."""
        return self.read(token)

    def read(self, tokens: Tensor) -> Tensor:
        """The next token's logits [B, vocab], after these further tokens [B, T]."""
        self._skim(tokens)
        return self.model(self._tokens)[:, -1]

    def _skim(self, tokens: Tensor) -> None:
        self._tokens: Tensor = torch.cat([self._tokens, tokens], dim=1)

    def _forget(self) -> None:
        self._tokens = torch.zeros(self.rows, 0, dtype=torch.long, device=self.device)


class _Cache(Context):
    remembers = True
    _cache: Any

    def read(self, tokens: Tensor) -> Tensor:
        logits, self._cache = self.model.read_with_cache(tokens, self._cache)
        return logits

    def _skim(self, tokens: Tensor) -> None:
        self.read(tokens)

    def _forget(self) -> None:
        self._cache = None


class _State(Context):
    remembers = True
    _state: Any

    def read(self, tokens: Tensor) -> Tensor:
        logits, self._state = self.model.advance(tokens, self._state)
        return logits[:, -1]

    def _skim(self, tokens: Tensor) -> None:
        for piece in tokens.split(PREFILL, dim=1):
            self.read(piece)

    def _forget(self) -> None:
        self._state = self.model.initial_state(self.rows)


class _FixedState(_State):
    in_place = True

    def __init__(self, model: Any, rows: int, device: torch.device) -> None:
        super().__init__(model, rows, device)
        self._state = with_tensor_position(model.initial_state(rows), device)
        self._deferred = model.deferred_writes(self._state) if offers(model, Deferring) else None

    def move_to(self, tokens: Tensor) -> None:
        if self._deferred:
            self._deferred.flush()
        super().move_to(tokens)

    def make_room(self) -> None:
        if self._deferred:
            self._deferred.make_room()

    def read_one(self, token: Tensor) -> Tensor:
        return self._deferred.advance_(token)[:, -1] if self._deferred else self.read(token)

    def read(self, tokens: Tensor) -> Tensor:
        return self.model.advance_(tokens, self._state)[:, -1]

    def _forget(self) -> None:
        fresh = self.model.initial_state(self.rows)
        torch._foreach_copy_(self._state.layers, fresh.layers)
        self._state.position.fill_(fresh.position)


def default_window(model: object, seq_len: int | None) -> int | None:
    """How far back a model that trained on rows of `seq_len` sees. None is the whole text."""
    conventions = conventions_of(model)
    if conventions.window or offers(model, Stateful):
        return conventions.window
    return seq_len or conventions.most_tokens


def new_context(model: object, rows: int, device: torch.device) -> Context:
    if offers(model, Stateful):
        return (_FixedState if offers(model, Replayable) else _State)(model, rows, device)
    return (_Cache if offers(model, Cached) else Context)(model, rows, device)
