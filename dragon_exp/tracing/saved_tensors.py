"""The tensors that a forward pass saves for the backward pass, by their names in the code."""

import copy
import dataclasses
import inspect
from collections import Counter
from operator import itemgetter
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from dragon_exp.config.layout import Layout, offloaded
from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.parallel.config import SingleConfig
from dragon_exp.tracing.fake_tensors import UntraceableError, fake_mode, is_own_code
from dragon_exp.tracing.memory_tracker import Allocation, MemoryTracker
from dragon_exp.tracing.tracer import Tracer, prepare_passes


class _Saved(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    size: int


class _NamingTracker(MemoryTracker):
    """Names a tensor `function.variable` after the variable that holds it, or else its operator."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[Allocation, _Saved] = {}
        self._named: set[Allocation] = set()

    def track(self, tensor: Tensor, op: Any) -> None:
        super().track(tensor, op)
        if self.phase != "passes" or not (block := self.block_of(tensor)):
            return
        frames = _callers()
        if block is self.blocks[-1] and block not in self.saved:
            name = f"{frames[0].f_code.co_name}.{op.overloadpacket.__name__}"
            dtype = str(tensor.dtype).removeprefix("torch.")
            self.saved[block] = _Saved(name, tuple(tensor.shape), dtype, block.size)
        for frame in frames:
            code = frame.f_code
            arguments = code.co_varnames[: code.co_argcount]
            for variable, x in frame.f_locals.items():
                held = isinstance(x, Tensor) and variable not in arguments and self.block_of(x)
                if held and held in self.saved and held not in self._named:
                    if variable not in ("out", "result"):  # its caller may have a better name
                        self._named.add(held)
                    name = f"{code.co_name}.{variable}"
                    self.saved[held] = self.saved[held]._replace(name=name, shape=tuple(x.shape))


def _callers() -> list[FrameType]:
    """The model's and the task's frames, from the innermost."""
    frames, frame = [], inspect.currentframe()
    while frame and frame.f_code is not _saved_by_forward.__code__:
        file, is_function = frame.f_code.co_filename, frame.f_code.co_name.isidentifier()
        if is_function and is_own_code(file) and file != __file__:
            frames.append(frame)
        frame = frame.f_back
    return frames


def saved_tensors(config: Config, layout: Layout, dataset: Dataset) -> list[dict[str, Any]] | None:
    """What the whole model saves for one micro-batch, largest first. None if it is untraceable."""
    fate = "offloaded" if "activations" in offloaded(config) else "kept"
    config = copy.deepcopy(config)
    config.parallel, config.data.batch_size = SingleConfig(), layout.micro_batch_size
    config.memory.offload = "none"
    ones: Any = dict.fromkeys(("devices", "num_nodes", "tensor", "stages", "virtual", "shard"), 1)
    layout, tracer = dataclasses.replace(layout, name="single", **ones), Tracer(config, dataset)
    plain = copy.deepcopy(config)
    plain.memory.lean, plain.memory.recompute_every = False, 0
    if plain.model.quant:
        plain.model.quant.saved = "none"
    try:
        fates = {fate: _saved_by_forward(config, layout, tracer)}
        if plain != config:
            fates["recomputed"] = _without(_saved_by_forward(plain, layout, tracer), fates[fate])
    except UntraceableError:
        return None
    entries = [
        {"name": name, "shape": list(shape), "dtype": dtype}
        | {"count": count, "bytes": count * size, "fate": fate}
        for fate, saved in fates.items()
        for (name, shape, dtype, size), count in Counter(saved).items()
    ]
    return sorted(entries, key=itemgetter("bytes"), reverse=True)


def _saved_by_forward(config: Config, layout: Layout, tracer: Tracer) -> list[_Saved]:
    rows, tracker = tracer.dataset.batch(0, range(layout.micro_batch_size)), _NamingTracker()
    with fake_mode(layout.accelerator), tracker.recording():
        strategy = tracer.build_rank(config, layout, tracker)
        batch = prepare_passes(strategy, 0, [rows])[0]
        tracker.phase = "passes"
        sums = strategy.objective(*batch)
        saved = [tensor for block, tensor in tracker.saved.items() if block.is_alive and block.size]
        del sums  # which held the graph
    return saved


def _without(saved: list[_Saved], kept: list[_Saved]) -> list[_Saved]:
    """`saved` less `kept`. They match by shape and dtype, since recomputation changes the names."""
    left = list(saved)
    for tensor in kept:
        if alike := [each for each in left if each[1:] == tensor[1:]]:
            left.remove(tensor if tensor in alike else alike[0])
    return left
