"""The Dragon Hatchling (BDH) model of Kosowski et al., arXiv 2509.26507.

Every layer applies the same three matrices. The neurons' part of a layer is in
`kernels.reference`; this file has the parameters and the stream that runs through the layers.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.kernels import dropout
from dragon_exp.kernels.executors import get_executor
from dragon_exp.kernels.layer import ROTARY_BASE, Layer, norm, rotation_table
from dragon_exp.models.base import INIT_STD, StagedModel
from dragon_exp.models.contracts import Share, SplitAxes, Stage, State

MATRICES = ("encoder", "encoder_v", "decoder")


class Dragon(StagedModel):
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
    ) -> None:
        super().__init__(dropout)
        self.n_layer, self.n_embd, self.n_head = n_layer, n_embd, n_head
        self.head_size = n = n_neurons // n_head
        self.executor, self.decay = executor, decay
        self.share = Share(range(n_head), range(n))

        self.embed = nn.Embedding(vocab_size, n_embd)
        nn.init.normal_(self.embed.weight, std=INIT_STD)
        self.encoder = nn.Parameter(torch.randn(n_head, n_embd, n) * INIT_STD)
        self.encoder_v = nn.Parameter(torch.randn(n_head, n_embd, n) * INIT_STD)
        self.decoder = nn.Parameter(torch.randn(n_neurons, n_embd) * INIT_STD)
        self.lm_head = nn.Parameter(torch.randn(n_embd, vocab_size) * INIT_STD)

        alibi = [2 ** (-8 * (h + 1) / n_head) for h in range(n_head)]
        self.slopes: Tensor  # γ = exp(-slope)
        self.register_buffer(
            "slopes", torch.tensor(decay_slopes or alibi, device="cpu"), persistent=False
        )
        if decay == "learned":
            self.decay_logit = nn.Parameter(self._initial_decay_logit())

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits [B, T, vocab] for tokens [B, T]."""
        keys, v = self.dropout_keys(tokens), self.read(tokens)
        rotation = self._rotation(0, tokens.shape[1], v)
        for index in range(self.n_layer):
            v, _ = self.layer(index, v, rotation, keys)
        return self.write(v)

    def advance(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        """Logits for tokens [B, T] that follow `state`, and the state after them."""
        keys, v = self.dropout_keys(tokens), self.read(tokens)
        rotation = self._rotation(state.position, tokens.shape[1], v)
        layers = []
        for index, before in enumerate(state.layers):
            v, after = self.layer(index, v, rotation, keys, before, state.position)
            assert after is not None
            layers.append(after)
        return self.write(v), State(tuple(layers), state.position + tokens.shape[1])

    def read(self, tokens: Tensor) -> Tensor:
        return self.share.scatter(norm(self.embed(tokens)))

    def layer(
        self,
        index: int,
        v: Tensor,
        rotation: Tensor,
        keys: Tensor | None,
        state: Tensor | None = None,
        start: Tensor | int = 0,
    ) -> tuple[Tensor, Tensor | None]:
        """v ← norm(v + norm(neurons(v))), with v [B, T, D] and the state ρ [B, H, n, D]."""
        layer = Layer(
            self.encoder,
            self.encoder_v,
            self.decoder,
            rotation,
            self._log_decay(),
            None if keys is None else self._dropout(keys, index, len(rotation), start),
            self.share.sum_over_head,
        )
        out, state = get_executor(self.executor, v.device)(self.share.enter(v), layer, state)
        return norm(v + norm(self.share.leave(out))), state

    def write(self, v: Tensor) -> Tensor:
        return self.share.gather(v) @ self.lm_head

    def initial_state(self, rows: int) -> State:
        shape = (rows, len(self.share.heads), len(self.share.neurons), self.n_embd)
        return State(tuple(self.lm_head.new_zeros(shape) for _ in range(self.n_layer)), 0)

    def initial_value(self, name: str, generator: torch.Generator) -> Tensor:
        if name == "decay_logit":
            return self._initial_decay_logit()
        return super().initial_value(name, generator)

    def hidden_matrices(self) -> Sequence[str]:
        return MATRICES

    def stages(self) -> Sequence[Stage]:
        shared = (*MATRICES, "decay_logit") if self.decay == "learned" else MATRICES
        return [
            Stage(lambda tokens, _: self.read(tokens), ["embed.weight"]),
            *(Stage(partial(self._layer_stage, i), shared) for i in range(self.n_layer)),
            Stage(lambda v, _: self.write(v), ["lm_head"]),
        ]

    def split_axes(self) -> dict[str, SplitAxes]:
        encoder = SplitAxes((self.n_head, self.n_embd, self.head_size), head=0, neuron=2)
        decoder = SplitAxes((self.n_head, self.head_size, self.n_embd), head=0, neuron=1)
        return {"encoder": encoder, "encoder_v": encoder, "decoder": decoder}

    def _layer_stage(self, index: int, v: Tensor, keys: Tensor | None) -> Tensor:
        return self.layer(index, v, self._rotation(0, v.shape[1], v), keys)[0]

    def _rotation(self, start: Tensor | int, length: int, like: Tensor) -> Tensor:
        return rotation_table(start, length, self.share.neurons, self.head_size, ROTARY_BASE, like)

    def _initial_decay_logit(self) -> Tensor:
        return -self.slopes.cpu().expm1().log()  # sigmoid of this is exp(-slope)

    def _log_decay(self) -> Tensor | None:
        if self.decay == "none":
            return None
        heads = slice(self.share.heads.start, self.share.heads.stop)
        if self.decay == "learned":
            return F.logsigmoid(self.share.replicate(self.decay_logit).float())[heads]
        return -self.slopes[heads]

    def _dropout(
        self, keys: Tensor, index: int, length: int, start: Tensor | int
    ) -> dropout.Dropout:
        heads, neurons = (
            torch.arange(held.start, held.stop, device=keys.device)
            for held in (self.share.heads, self.share.neurons)
        )
        units = dropout.unit_keys(heads[:, None] * self.head_size + neurons)
        return dropout.Dropout(self.dropout, dropout.token_keys(keys, index, length, start), units)
