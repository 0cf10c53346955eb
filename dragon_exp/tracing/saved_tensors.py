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
from dragon_exp.tracing.memory_tracker import Block, MemoryTracker
from dragon_exp.tracing.tracer import Tracer, passes_of


class _Form(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    size: int


class _Namer(MemoryTracker):
    """Calls a tensor `function.variable` once one holds it, and until then by its operator."""

    def __init__(self) -> None:
        super().__init__()
        self.forms: dict[Block, _Form] = {}
        self._named: set[Block] = set()

    def enter(self, tensor: Tensor, op: Any) -> None:
        super().enter(tensor, op)
        if self.phase != "passes" or not (block := self.block_of(tensor)):
            return
        frames = _callers()
        if block is self.blocks[-1] and block not in self.forms:
            name = f"{frames[0].f_code.co_name}.{op.overloadpacket.__name__}"
            dtype = str(tensor.dtype).removeprefix("torch.")
            self.forms[block] = _Form(name, tuple(tensor.shape), dtype, block.size)
        for frame in frames:
            code = frame.f_code
            arguments = code.co_varnames[: code.co_argcount]
            for variable, x in frame.f_locals.items():
                held = isinstance(x, Tensor) and variable not in arguments and self.block_of(x)
                if held and held in self.forms and held not in self._named:
                    if variable not in ("out", "result"):  # its caller may have a better name
                        self._named.add(held)
                    name = f"{code.co_name}.{variable}"
                    self.forms[held] = self.forms[held]._replace(name=name, shape=tuple(x.shape))


def _callers() -> list[FrameType]:
    """The model's and the task's frames, from the innermost."""
    frames, frame = [], inspect.currentframe()
    while frame and frame.f_code is not _left_alive.__code__:
        file, is_function = frame.f_code.co_filename, frame.f_code.co_name.isidentifier()
        if is_function and is_own_code(file) and file != __file__:
            frames.append(frame)
        frame = frame.f_back
    return frames


def saved_tensors(config: Config, layout: Layout, dataset: Dataset) -> list[dict[str, Any]] | None:
    """For one micro-batch and the whole model, the largest first. None if it cannot be traced."""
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
        fates = {fate: _left_alive(config, layout, tracer)}
        if plain != config:
            fates["recomputed"] = _without(_left_alive(plain, layout, tracer), fates[fate])
    except UntraceableError:
        return None
    entries = [
        {"name": name, "shape": list(shape), "dtype": dtype}
        | {"count": count, "bytes": count * size, "fate": fate}
        for fate, forms in fates.items()
        for (name, shape, dtype, size), count in Counter(forms).items()
    ]
    return sorted(entries, key=itemgetter("bytes"), reverse=True)


def _left_alive(config: Config, layout: Layout, tracer: Tracer) -> list[_Form]:
    rows, namer = tracer.dataset.batch(0, range(layout.micro_batch_size)), _Namer()
    with fake_mode(layout.accelerator), namer.recording():
        strategy = tracer.assembled(config, layout, namer)
        batch = passes_of(strategy, 0, [rows])[0]
        namer.phase = "passes"
        sums = strategy.objective(*batch)
        forms = [form for block, form in namer.forms.items() if block.is_alive and block.size]
        del sums  # which held the graph
    return forms


def _without(forms: list[_Form], kept: list[_Form]) -> list[_Form]:
    """Recomputation runs through other functions, so a kept tensor may have another name there."""
    left = list(forms)
    for form in kept:
        if alike := [each for each in left if each[1:] == form[1:]]:
            left.remove(form if form in alike else alike[0])
    return left
