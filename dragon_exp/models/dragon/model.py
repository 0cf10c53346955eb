"""The Dragon Hatchling (BDH) model of Kosowski et al., arXiv 2509.26507.

Every layer applies the same three matrices. The neurons' part of a layer is in
`kernels.reference`; this file has the parameters and the stream that runs through the layers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dragon_exp.kernels import dropout
from dragon_exp.kernels.embedding import Embedding
from dragon_exp.kernels.executors import choose_executor, get_executor
from dragon_exp.kernels.layer import ROTARY_BASE, Matrices, Operands, norm, round_matrices, wide
from dragon_exp.models.base import INIT_STD, StagedModel
from dragon_exp.models.contracts import Share, SplitAxes, Stage, State
from dragon_exp.models.dragon.lowbit.config import MATRICES, QuantConfig
from dragon_exp.models.dragon.lowbit.weights import layer_options, quantized_matrices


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
        quant: QuantConfig | None = None,
    ) -> None:
        super().__init__(dropout)
        self.n_layer, self.n_embd, self.n_head = n_layer, n_embd, n_head
        self.head_size = n = n_neurons // n_head
        self.executor, self.decay, self.quant = executor, decay, quant or QuantConfig()
        self.share = Share(range(n_head), range(n))
        self.lean = False  # recompute the neurons in the backward pass instead of keeping them
        self.recompute_every = 0  # if set, `advance` saves one input per this many layers
        self._rounded: Matrices | None = None

        self.embed = Embedding(vocab_size, n_embd)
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
        for layer in self._layers(range(self.n_layer), tokens.shape[1], v, keys):
            v, _ = self.layer(v, layer)
        return self.write(v)

    def advance(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        """Logits for tokens [B, T] that follow `state`, and the state after them."""
        keys, v = self.dropout_keys(tokens), self.read(tokens)
        layers = self._layers(range(self.n_layer), tokens.shape[1], v, keys, state.position)
        run, every = self._run_layers, self.n_layer
        states: list[Tensor] = []
        if self.recompute_every and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            every = self.recompute_every
        for i in range(0, self.n_layer, every):
            v, after = run(v, layers[i : i + every], state.layers[i : i + every])
            states += after
        return self.write(v), State(tuple(states), state.position + tokens.shape[1])

    @torch.no_grad()
    def advance_(self, tokens: Tensor, state: State) -> Tensor:
        """`advance` in place, for a CUDA graph to replay. The position is a 0-d int64 tensor."""
        if not isinstance(state.position, Tensor):
            raise TypeError("advance_ updates state.position in place, so it must be a tensor.")
        keys, v = self.dropout_keys(tokens), self.read(tokens)
        layers = self._layers(range(self.n_layer), tokens.shape[1], v, keys, state.position)
        for layer, before in zip(layers, state.layers, strict=True):
            v, after = self.layer(v, layer._replace(in_place=True), before)
            if after is not None and after is not before:
                before.copy_(after)
        state.position.add_(tokens.shape[1])
        return self.write(v)

    def watch(
        self, tokens: Tensor, state: State, observe: Callable[[int, Tensor, Tensor], None]
    ) -> State:
        """`advance` without dropout or logits. `observe` gets each layer's depth, x and g."""
        executor, self.executor = self.executor, "dense"
        try:
            v = self.read(tokens)
            layers = self._layers(range(self.n_layer), tokens.shape[1], v, None, state.position)
            watched = [layer._replace(observe=partial(observe, layer.depth)) for layer in layers]
            _, states = self._run_layers(v, watched, state.layers)
        finally:
            self.executor = executor
        return State(tuple(states), state.position + tokens.shape[1])

    @contextmanager
    def constant_weights(self) -> Iterator[None]:
        """Quantize the matrices and cast them to autocast's dtype now, not on each call inside.

        A CUDA graph captured inside reads these copies, so it must be replayed inside too.
        """
        outer, self._rounded = self._rounded, round_matrices(*self._matrices())
        try:
            yield
        finally:
            self._rounded = outer

    def read(self, tokens: Tensor) -> Tensor:
        return self.share.scatter(norm(self.embed(tokens)))

    def layer(
        self, v: Tensor, layer: Operands, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """v ← norm(v + norm(neurons(v))), with v [B, T, D] and the state ρ [B, H, n, D]."""
        return self._update(v, self.share.enter(v), layer, state)

    def write(self, v: Tensor) -> Tensor:
        return self.share.gather(v) @ self.lm_head

    def prepare_for_run(self, lean: bool, device: torch.device) -> None:
        self.lean = lean
        choose_executor(self.executor, device)  # probes Triton now, not during a capture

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

    def _run_layers(
        self, v: Tensor, layers: Sequence[Operands], before: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        states = []
        for layer, state in zip(layers, before, strict=True):
            v, after = self.layer(v, layer, state)
            assert after is not None
            states.append(after)
        return v, states

    def _layer_stage(self, index: int, v: Tensor, keys: Tensor | None) -> Tensor:
        whole = self.share.enter(v)  # a rank's v may be only a slice of the tokens
        (layer,) = self._layers(range(index, index + 1), whole.shape[1], v, keys)
        return self._update(v, whole, layer, None)[0]

    def _update(
        self, v: Tensor, whole: Tensor, layer: Operands, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        executor = get_executor(self.executor, v)
        neurons: Callable[..., Any] = executor.neurons
        if self.lean and torch.is_grad_enabled():
            neurons = partial(checkpoint, neurons, use_reentrant=False, preserve_rng_state=False)
        if executor.reads_rounded and state is not None:  # the fast executors take a tuple
            out, (state,) = neurons(whole, layer, (state,))
        else:
            out, state = neurons(whole, layer, state)
        return executor.residual(v, self.share.leave(out)), state

    def _matrices(self) -> Matrices:
        if self._rounded is not None and not torch.is_grad_enabled():
            return self._rounded
        masters = self.encoder, self.encoder_v, self.decoder
        return quantized_matrices(masters, self.quant, self.share)

    def _layers(
        self, indices: range, length: int, v: Tensor, keys: Tensor | None, start: Tensor | int = 0
    ) -> list[Operands]:
        """The arguments of these layers for one pass. They share all but their dropout keys."""
        executor = get_executor(self.executor, v)
        matrices, rounded = self._matrices(), None
        if executor.reads_rounded:
            rounded = self._rounded or round_matrices(*matrices)
            if torch.is_grad_enabled() and len(indices) > 1:
                # Autograd sums the layers' gradients in the dtype of the tensor that they share.
                encoder, encoder_v, decoder = (m.to(wide(m.dtype)) for m in matrices)
                matrices = encoder, encoder_v, decoder
        rotation = executor.rotation(
            start, length, self.share.neurons, self.head_size, ROTARY_BASE, v
        )
        log_decay, sum_over_head = self._log_decay(), self.share.sum_over_head
        masks = (
            [None] * len(indices) if keys is None else self._dropouts(keys, indices, length, start)
        )
        lowbit = layer_options(self.quant, self.share)
        return [
            Operands(
                *matrices, rotation, log_decay, m, sum_over_head, rounded, depth=i, lowbit=lowbit
            )
            for i, m in zip(indices, masks, strict=True)
        ]

    def _initial_decay_logit(self) -> Tensor:
        return -self.slopes.cpu().expm1().log()  # sigmoid of this is exp(-slope)

    def _log_decay(self) -> Tensor | None:
        if self.decay == "none":
            return None
        heads = slice(self.share.heads.start, self.share.heads.stop)
        if self.decay == "learned":
            return F.logsigmoid(self.share.replicate(self.decay_logit).float())[heads]
        return -self.slopes[heads]

    def _dropouts(
        self, keys: Tensor, indices: range, length: int, start: Tensor | int
    ) -> list[dropout.Dropout]:
        sites, heads, neurons = (
            torch.arange(held.start, held.stop, dtype=torch.int32, device=keys.device)
            for held in (indices, self.share.heads, self.share.neurons)
        )
        units = dropout.unit_keys(heads[:, None] * self.head_size + neurons)
        tokens = dropout.token_keys(keys, sites[:, None], length, start)
        return [dropout.Dropout(self.dropout, each, units) for each in tokens.unbind()]
