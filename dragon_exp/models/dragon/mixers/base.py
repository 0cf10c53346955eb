"""The contract of a mixer, and the loop that runs one over a sequence."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dragon_exp.kernels.layer import wide
from dragon_exp.models.base import compiled
from dragon_exp.models.dragon.mixers.documents import Documents

Tensors = tuple[Tensor, ...]
LayerState = Tensors | None  # None when the caller wants no state, as in `Dragon.forward`
Shapes = dict[str, dict[str, int]]


class Mixer(nn.Module):
    """The part of a Dragon's layer in which a token reads the tokens before it.

    A subclass writes `state_shapes` and `token`, and for speed `chunk`. All layers share the
    mixer's parameters, which start as its constructor leaves them. Each layer has its own state.
    """

    chunk_size = 64  # the tokens in one call of `chunk`
    longest_chunk: int | None = None  # a limit that `model.executor=dense` respects too
    matrices: Sequence[str] = ()  # the parameters that Muon takes
    undecayed: Sequence[str] = ()  # those that take no weight decay, besides scalars and vectors

    # Both take (state, *inputs) and return (o, state). The state is a tuple in the order of
    # `state_shapes`, with rows first, and o is [B, H or 1, T, D]. `token` always has T = 1.
    # For data.isolate_documents, `chunk` must take `documents` too, and apply its masks.
    token: Callable[..., tuple[Tensor, Tensors]]
    chunk: Callable[..., tuple[Tensor, Tensors]]

    def __init__(self, n_embd: int, n_head: int, n_neurons: int) -> None:
        super().__init__()
        self.n_embd, self.n_head, self.head_size = n_embd, n_head, n_neurons // n_head

    def state_shapes(self) -> Shapes:
        """Each tensor of one row's state, by name, with the name and size of each of its axes.

        The state starts at zero.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a state_shapes method.")

    def inputs(self, x: Tensor, v: Tensor, layer: Any) -> Sequence[Tensor | None]:
        """What `token` and `chunk` get, from neurons x [B, H, T, n] and values v [B, 1, T, D].

        Work that needs no state is fastest here. Each result is cut along axis -2, the tokens,
        unless that axis has length 1. `layer` is the `Layer`, which offers `layer.rope`.
        """
        return x, v

    def without_state(self, *inputs: Any) -> Tensor | None:
        """Optional, for speed: the o of `chunk` from a zero state, when no state is wanted."""
        return None


class Chunking(NamedTuple):
    """How an executor runs a mixer."""

    size: int | None  # tokens in a chunk; 1 is the recurrence, and None is the whole sequence
    loop: Callable[..., tuple[Tensor, Tensors]] | None = None  # in place of the plain loop


def zero_state(
    mixer: Mixer, rows: int, heads: int, neurons: int, like: Tensor, dtype: torch.dtype
) -> Tensors:
    """One layer's state before any token, on a rank that holds this many heads and neurons."""
    held = {"head": heads, "neuron": neurons}
    is_split = (heads, neurons) != (mixer.n_head, mixer.head_size)
    shapes = [
        [held[axis] if is_split and axis in held else size for axis, size in axes.items()]
        for axes in mixer.state_shapes().values()
    ]
    return tuple([like.new_zeros([rows, *shape], dtype=dtype) for shape in shapes])


def run_mixer(
    mixer: Mixer, x: Tensor, v: Tensor, layer: Any, state: LayerState
) -> tuple[Tensor, LayerState]:
    """The mixer's output for a whole sequence, and the state after it if one was given."""
    device = x.device.type
    is_autocast = torch.is_autocast_enabled(device)
    if is_autocast and torch.get_autocast_dtype(device) == torch.float16:
        with torch.autocast(device, enabled=False):  # sums over the past exceed fp16's range
            state = state and tuple([part.float() for part in state])
            return run_mixer(mixer, x.float(), v.float(), layer, state)
    rows, heads, length, neurons = x.shape
    inputs, size = mixer.inputs(x, v, layer), min(layer.chunking.size or length, length)
    is_whole = state is None and 1 < size == length and layer.starts is None
    if is_whole and (o := mixer.without_state(*inputs)) is not None:
        return o, None
    dtype = wide(v.dtype) if is_autocast else v.dtype
    first = zero_state(mixer, rows, heads, neurons, v, dtype) if state is None else state
    if not hasattr(mixer, "chunk"):
        size = 1
    form = mixer.token if size == 1 else mixer.chunk
    if layer.starts is not None:
        form = MethodType(_isolated_token if size == 1 else _isolated_chunk, mixer)
        inputs = [layer.starts[:, None, :, None], *inputs]
    if size == length:
        o, last = form(first, *inputs)
    else:
        o, last = (layer.chunking.loop or _loop)(form, first, inputs, length, size)
    return o, None if state is None else tuple(last)


def _isolated_token(mixer: Mixer, state: Tensors, starts: Tensor, *inputs: Any) -> Any:
    return mixer.token(tuple(map(Documents(starts).carried, state)), *inputs)


def _isolated_chunk(mixer: Mixer, state: Tensors, starts: Tensor, *inputs: Any) -> Any:
    return mixer.chunk(state, *inputs, documents=Documents(starts))


def _loop(
    form: Callable[..., Any], state: Tensors, inputs: Sequence[Any], length: int, size: int
) -> tuple[Tensor, Tensors]:
    count, outputs = -(-length // size), []
    pieces = [[x] * count if x is None or x.shape[-2] == 1 else x.split(size, -2) for x in inputs]
    for piece in zip(*pieces, strict=True):
        o, state = form(state, *piece)
        outputs.append(o)
    return torch.cat(outputs, -2), state


@cache
def compiled_loop() -> Callable[..., tuple[Tensor, Tensors]]:
    """Compiles one chunk and loops in Python, so that a longer row takes no longer to compile."""

    def loop(form: Any, *rest: Any) -> tuple[Tensor, Tensors]:
        return _loop(partial(compiled(form.__func__), form.__self__), *rest)

    return torch.compiler.disable(loop)
