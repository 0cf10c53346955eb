"""Next-token prediction with carried state: truncated backpropagation through time."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.data.config import TextConfig
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.text import TextDataset
from dragon_exp.errors import RunError, UsageError
from dragon_exp.hardware.devices import to_device
from dragon_exp.models.contracts import Splittable, State, Stateful, offers, require_intact
from dragon_exp.models.dragon.lowbit.state_codec import pack_state, unpack_state
from dragon_exp.parallel.base import Strategy
from dragon_exp.runs.checkpoints import Checkpoint
from dragon_exp.runs.console import log
from dragon_exp.step.contracts import Host, Loss
from dragon_exp.tasks.lm.contexts import wide_initial_state
from dragon_exp.tasks.lm.task import LanguageModeling
from dragon_exp.tasks.stream.carried_state import (
    Packed,
    has_neuron_axes,
    load_carried,
    snapshot_carried,
)
from dragon_exp.tasks.stream.config import StreamConfig


class _Slot:
    """A micro-batch's rows of the carried state.

    It is a plain object, since a captured step and the layouts' wrappers copy tuples and dicts.
    """

    def __init__(self, before: Packed) -> None:
        self.before = before  # views, which only `commit_step` and a reset write to
        self.after: Packed = []


class StreamedLanguageModeling:
    """Each row reads on from where its last window ended. All rows are at the same position."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.config, self.options = config, cast(StreamConfig, config.task)
        self.dataset = cast(TextDataset, dataset)
        self.chunk, self.codec = chunk_of(config), codec_of(config)
        self._plain = LanguageModeling(vocab_size=self.dataset.vocab_size)
        self.carried: Packed = []  # this rank's rows; a checkpoint fills it, or the first step
        self._slots: dict[range, _Slot] = {}

    def check_model(self, model: nn.Module, layout: Layout) -> None:
        config = self.config
        if not isinstance(model, Stateful):
            raise UsageError(
                f"task=lm_stream carries a model's state, and {type(model).__name__} offers no "
                "initial_state(rows) and advance(tokens, state). Add them, or use task=lm."
            )
        require_intact(model, Stateful, "task=lm_stream")
        if config.memory.recompute_every and not hasattr(model, "recompute_every"):
            raise UsageError(
                "memory.recompute_every acts on a model's stages, and task=lm_stream calls its "
                "advance. Set it to 0, and lower task.chunk to save memory."
            )
        if layout.tensor > 1 and offers(model, Splittable) and not has_neuron_axes(model):
            raise UsageError(  # checkpoints shard the state along these axes
                "task=lm_stream needs a model that offers split_axes() to keep its state as "
                "[rows, heads, neurons, ...]. Change its shape, or use task=lm."
            )
        if config.parallel.sequence_parallel and self.chunk % layout.tensor:
            raise UsageError(
                f"With parallel.sequence_parallel, task.chunk ({self.chunk}) must be a "
                f"multiple of parallel.tensor_size ({layout.tensor}). Change either."
            )
        memory = getattr(config.model, "mixer", None), getattr(config.model, "decay", None)
        if memory == ("linear", "none") and not self.options.stretch:
            log.warning(
                "With model.decay=none the state never fades, and a long stretch is learned "
                "poorly. Set model.decay=alibi, or a short task.stretch."
            )

    def prepare_step(self, step: int, batches: list[Any], host: Host) -> list[Any]:
        """Cut the micro-batches into chunks, one a pass, so one chunk's activations are held."""
        position = self.dataset.position(step)
        if position == 0 or not self.carried:
            self._reset(host)
        passes, rows = [], range(0)
        for batch in batches:
            size, length = batch["inputs"].shape
            rows = range(rows.stop, rows.stop + size)
            slot = self._slots[rows] = self._slots.get(rows) or _Slot(self._views(rows))
            for start in range(0, length, self.chunk):
                chunk = {name: x[:, start : start + self.chunk] for name, x in batch.items()}
                chunk["position"] = _position(position + start, batch["inputs"])
                passes.append(chunk | {"slot": slot, "is_first": start == 0})
        return passes

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        if "slot" not in batch:
            return self._stretch_loss(model, batch)
        slot = batch["slot"]
        before = slot.before if batch["is_first"] else slot.after
        tokens, position = batch["inputs"], batch["position"]
        options = self._plain.model_options(model, batch)
        outputs, slot.after = _advance(model, tokens, before, position, self.codec, options)
        return self._plain.score(outputs, batch)

    def commit_step(self) -> None:
        held = set(map(_address, _flat(self.carried)))
        for slot in self._slots.values():
            if slot.after:
                # A model may hand back a part of the state that it was given.
                new = [x.clone() if _address(x) in held else x for x in _flat(slot.after)]
                torch._foreach_copy_(_flat(slot.before), new)
                slot.after = []

    def start_state(self, model: nn.Module, step: int, rows: range) -> State:
        """The state with which `rows` will start `step`. They count from this rank's first row."""
        position = self.dataset.position(step)
        is_fresh = position == 0 or not self.carried
        packed = _initial(model, len(rows), self.codec) if is_fresh else self._views(rows)
        return _unpacked(packed, position, self.codec)

    def snapshot_rank_state(self, strategy: Strategy, copy: bool) -> Callable[[Path], None] | None:
        return snapshot_carried(self.carried, strategy, copy) if self.carried else None

    def load_rank_state(self, strategy: Strategy, checkpoint: Checkpoint) -> None:
        self.carried = load_carried(strategy, checkpoint)
        if not self.carried and self.dataset.position(checkpoint.step):
            raise RunError(
                f"{checkpoint.path} is a copy without the carried state, so the run cannot "
                "continue from it. Start a new one with run.init_from."
            )

    @torch.compiler.disable  # it would unroll the loop
    def _stretch_loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Loss:
        """A validation row is a whole stretch. Padding makes the ranks' passes equal in number."""

        def options(span: slice) -> dict[str, Any]:
            return self._plain.model_options(model, {name: x[:, span] for name, x in batch.items()})

        outputs = read_in_chunks(model, batch["inputs"], self.chunk, self.codec, options)
        targets = batch["targets"].split(self.chunk, dim=1)
        parts = [
            self._plain.score(x, {"targets": y}) for x, y in zip(outputs, targets, strict=True)
        ]
        losses, counts = zip(*parts, strict=True)
        return torch.stack(losses).sum(), torch.stack(counts).sum()

    def _reset(self, host: Host) -> None:
        """Reset the state in place, since a captured step keeps reading the same tensors."""
        fresh = host.run_model(lambda model: _initial(model, 1, self.codec))
        self.carried = self.carried or [
            tuple(x.new_empty(len(host.rows), *x.shape[1:]) for x in layer) for layer in fresh
        ]
        for held, row in zip(_flat(self.carried), _flat(fresh), strict=True):
            held.copy_(row)

    def _views(self, rows: range) -> Packed:
        return [tuple(x[rows.start : rows.stop] for x in layer) for layer in self.carried]


def read_in_chunks(
    model: nn.Module,
    tokens: Tensor,
    chunk: int,
    codec: str,
    options: Callable[[slice], Mapping[str, Any]] = lambda _: {},
) -> Iterator[Tensor]:
    """The model's output for tokens [B, T] from the initial state, a chunk at a time.

    `options` gives the further arguments of `advance` for a span of the tokens.
    """
    state = _initial(model, len(tokens), codec)
    for start in range(0, tokens.shape[1], chunk):
        span = slice(start, start + chunk)
        outputs, state = _advance(model, tokens[:, span], state, start, codec, options(span))
        yield outputs


def chunk_of(config: Config) -> int:
    return getattr(config.task, "chunk", None) or cast(TextConfig, config.data).seq_len


def codec_of(config: Config) -> str:
    quant = config.model.quant
    return quant.state if quant else "none"


def _initial(model: nn.Module, rows: int, codec: str) -> Packed:
    return [pack_state(x, codec) for x in wide_initial_state(cast(Stateful, model), rows).layers]


def _unpacked(state: Packed, position: Tensor | int, codec: str) -> State:
    return State(tuple(x[0] if codec == "none" else unpack_state(x) for x in state), position)


def _advance(
    model: nn.Module,
    tokens: Tensor,
    before: Packed,
    position: Tensor | int,
    codec: str,
    options: Mapping[str, Any],
) -> tuple[Tensor, Packed]:
    state = _unpacked(before, position, codec)
    logits, after = cast(Stateful, model).advance(tokens, state, **options)
    if [x.shape for x in after.layers] != [x.shape for x in state.layers]:
        raise UsageError(
            f"task=lm_stream needs a state of a fixed size, and {type(model).__name__}.advance "
            "changed its shapes. Keep those of initial_state, or use task=lm."
        )
    pairs = zip(after.layers, state.layers, strict=True)
    return logits, [pack_state(new.to(old.dtype), codec) for new, old in pairs]


def _position(tokens_read: int, like: Tensor) -> Tensor:
    """A tensor, since a captured step would freeze an int. It leaves the CPU only for CUDA."""
    position = torch.tensor(tokens_read)
    return to_device(position, like.device) if like.is_cuda else position


def _flat(state: Packed) -> list[Tensor]:
    return [part for layer in state for part in layer]


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
