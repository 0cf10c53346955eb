"""What a model may offer beyond `forward`. Any `nn.Module` trains on one device, DDP and FSDP."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar, cast, runtime_checkable

import torch
from torch import Tensor, nn

from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError

Offered = TypeVar("Offered")


@runtime_checkable
class Initialized(Protocol):
    """Per-parameter initialization, so that no parameter's values depend on another's."""

    def initial_value(self, name: str, generator: torch.Generator) -> Tensor:
        """The whole parameter `name`, on the CPU, drawn from `generator` alone."""


@runtime_checkable
class Pretrained(Initialized, Protocol):
    """A model whose initial weights may come from files."""

    def initial_buffers(self) -> dict[str, Tensor]:
        """The entries of its state dict that are not parameters, if the files have them."""

    def check_start(self, config: Config, added_tokens: int) -> None:
        """Called before a run's first step. It refuses files that do not load."""


@dataclass(frozen=True)
class Conventions:
    """What a model from another library states in its attribute `conventions`."""

    modules: Mapping[str, str] = field(default_factory=dict)  # its names for embed and lm_head
    window: int | None = None  # the longest text that it was pretrained on
    most_tokens: int | None = None  # the longest that it can read at all
    start_token: int | None = None
    end_tokens: Sequence[int] = ()

    def check_length(self, tokens: int, what: str) -> None:
        if self.most_tokens and tokens > self.most_tokens:
            raise UsageError(
                f"{what} is {tokens:,} tokens, and this model has positions for only "
                f"{self.most_tokens:,}. Make it shorter."
            )


def conventions_of(model: object) -> Conventions:
    found = getattr(model, "conventions", None)
    return found if isinstance(found, Conventions) else Conventions()


@runtime_checkable
class Keyed(Protocol):
    """Dropout that is the same on every layout.

    Before each training pass `row_keys` is set to int32 [B]: a hash of the seed, the step and
    each row's place in the global batch.
    """

    row_keys: Tensor | None

    def dropout_keys(self, inputs: Tensor) -> Tensor | None:
        """The keys to hand to the model's stages: None when nothing is dropped."""


@runtime_checkable
class Hidden(Protocol):
    """Tells Muon which matrices to take."""

    def hidden_matrices(self) -> Sequence[str]:
        """Names of the matrices between the embedding and the output head."""


@runtime_checkable
class Undecayed(Protocol):
    def undecayed_parameters(self) -> Sequence[str]:
        """Names of the parameters that take no weight decay, unless their group sets one."""


class Stage(NamedTuple):
    """One step of a model's forward pass. `run` takes the previous output and the row keys."""

    run: Callable[[Tensor, Tensor | None], Tensor]
    parameters: Sequence[str]  # names of the parameters that it reads; stages may share them


@runtime_checkable
class Staged(Protocol):
    """A model split into stages, which pipelines and recomputation need."""

    def stages(self) -> Sequence[Stage]:
        """The input stage, one per layer, and the output stage. In order, they are `forward`."""


@runtime_checkable
class Layered(Protocol):
    """For a model without stages: FSDP gathers these modules, and recomputes them, one by one."""

    def layer_modules(self) -> Sequence[nn.Module]: ...


@runtime_checkable
class Summarizing(Staged, Protocol):
    """Stages whose output starts with summaries, which a pipeline sends to a rank only once.

    The summaries lie along axis 0. Each later stage but the last passes them on unchanged, at the
    same indices.
    """

    def summaries_after(self, stage: int) -> int:
        """The number of summaries in the output of `stages()[stage]`."""


class State(NamedTuple):
    """What a model remembers of the tokens it has read."""

    layers: tuple[Tensor, ...]  # rows first; a layer may have several
    position: Tensor | int


@runtime_checkable
class Stateful(Protocol):
    """A fixed-size recurrent state, for streaming and for generation in constant time per token."""

    def initial_state(self, rows: int) -> State:
        """The state before any token."""

    def advance(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        """Logits for tokens [B, T] that follow `state`, and the state after them."""


@runtime_checkable
class Replayable(Stateful, Protocol):
    """State that advances in place, so that a token's step can be a CUDA graph."""

    def advance_(self, tokens: Tensor, state: State) -> Tensor:
        """`advance`, writing into `state`, whose position is a tensor on the device."""

    def constant_weights(self) -> AbstractContextManager[None]:
        """A block in which the weights do not change, so that casts of them may be kept."""


class Deferred(Protocol):
    """Advances a state by single tokens, and holds their writes back to add several at once."""

    def make_room(self) -> None:
        """Call this before each `advance_`, and before each replay of one."""

    def advance_(self, token: Tensor) -> Tensor:
        """The logits after one token a row."""

    def flush(self) -> None:
        """Bring the state up to date."""


@runtime_checkable
class Deferring(Replayable, Protocol):
    def deferred_writes(self, state: State) -> Deferred | None:
        """None if it would not be faster than the model's own `advance_`."""


@runtime_checkable
class Cached(Protocol):
    """A cache that grows with the text, such as attention's keys and values, for generation."""

    def read_with_cache(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The next token's logits [B, vocab] after tokens [B, T], and the cache, at first None."""


@runtime_checkable
class Watched(Stateful, Protocol):
    """A Dragon's neurons, for the views of them."""

    def watch(
        self, tokens: Tensor, state: State, observe: Callable[[int, Tensor, Tensor], None]
    ) -> State:
        """`advance` without logits. `observe` gets each layer's depth, x and g [B, H, T, n]."""


@runtime_checkable
class Isolating(Protocol):
    """For data.isolate_documents: no token sees past the start of its document.

    `starts` is bool [B, T]. A model that has `stages` or `advance` gets it there too, by name.
    """

    def forward(self, tokens: Tensor, starts: Tensor | None = None) -> Tensor: ...


class Summed(NamedTuple):
    """A loss in place of logits. It is no tensor, so code that edits the logits fails on it."""

    loss: Tensor


Head = Callable[[Tensor, Tensor], Summed]  # in place of stream [B, T, D] · matrix [D, vocab]


@runtime_checkable
class Headed(Protocol):
    """Logits that are one product, which a task may compute together with its loss.

    `forward`, and `stages` and `advance` if the model has them, take a `Head` as `head`. In place
    of the logits they then return its loss, a scalar. One that cannot returns the logits.
    """

    def head_modules(self) -> Sequence[nn.Module]:
        """The modules whose output is the logits, the model among them."""


class SplitAxes(NamedTuple):
    """Where a parameter's heads and neurons are, once it is viewed in `shape`."""

    shape: tuple[int, ...]
    head: int
    neuron: int


def _same(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Share:
    """The neurons that a rank holds, and the hooks that communicate with the other ranks."""

    heads: range
    neurons: range  # within each of those heads
    enter: Callable[[Tensor], Tensor] = _same  # on the stream [B, T, D], before the neurons read it
    leave: Callable[[Tensor], Tensor] = _same  # on the neurons' partial output: sums it
    replicate: Callable[[Tensor], Tensor] = _same  # on an unsplit parameter that the neurons read
    scatter: Callable[[Tensor], Tensor] = _same  # on the stream, after the input stage
    gather: Callable[[Tensor], Tensor] = _same  # on the stream, before the output stage
    sum_over_head: Callable[[Tensor], Tensor] | None = None  # set when heads are cut
    per_token: Callable[[Tensor], Tensor] = _same  # on a parameter applied to the scattered stream
    total: Callable[[Tensor], Tensor] = _same  # the sum over all ranks' shares, with no gradient
    largest: Callable[[Tensor], Tensor] = _same  # their maximum, likewise
    token_ranks: int = 1  # the ranks over which `scatter` spreads the tokens


@runtime_checkable
class Splittable(Protocol):
    """Tensor parallelism. The layout cuts the parameters, then replaces `share`.

    If the model is also `Stateful`, each state is [rows, heads, neurons, ...].
    """

    share: Share

    def split_axes(self) -> dict[str, SplitAxes]:
        """The parameters that have a neuron axis, by name."""


@runtime_checkable
class Tunable(Protocol):
    """A Dragon, which takes a run's execution settings."""

    def prepare_for_run(self, lean: bool, device: torch.device) -> None:
        """Called once, before the model is distributed or its step is captured."""

    def executor_on(self, device: torch.device) -> tuple[str, str | None]:
        """The executor that runs the layer, and why no fast one can, if that is so."""


@runtime_checkable
class Precompiling(Protocol):
    def compile_kernels(self, rows: int, length: int, device: torch.device) -> None:
        """Compile ahead, and side by side, what steps on rows × length tokens will need."""


class Compilable(Protocol):
    def compile_layers(self) -> None:
        """From now on, run each layer through `torch.compile` in training."""


def offers(model: object, protocol: Callable[..., Offered]) -> TypeGuard[Offered]:
    """Whether the model has the protocol's methods, and its subclass has not broken them."""
    return isinstance(model, cast(type, protocol)) and not _lacks(model, protocol)


def require_intact(model: object, protocol: object, feature: str) -> None:
    """Refuse `feature` if the model inherits the protocol's methods, but they no longer hold."""
    if reason := _lacks(model, protocol):
        raise UsageError(f"{feature} does not work with this model: {reason}.")


def require_isolating(model: object, *methods: str) -> None:
    """Refuse a model that would not keep documents apart in `forward` and in these methods."""
    require_intact(model, Isolating, "data.isolate_documents")
    for name in ("forward", *methods):
        if "starts" not in signature(getattr(model, name)).parameters:
            raise UsageError(
                f"data.isolate_documents passes the argument starts, and {type(model).__name__}."
                f"{name} has none. Add it, or remove the key."
            )


def _lacks(model: object, protocol: object) -> str | None:
    return getattr(model, "lacks", lambda _: None)(protocol)
