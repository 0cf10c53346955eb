"""Save a streamed run's carried state in a checkpoint, and load it on any layout.

The state may be larger than the model, so ranks never exchange it. Each rank writes its own shard,
with the ranges of rows, heads and neurons that the shard covers. On loading, a rank reads the
parts of those shards that overlap its own ranges.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from dragon_exp.checkpoint.tensors import save_tensors
from dragon_exp.models.contracts import Splittable
from dragon_exp.parallel.base import Strategy
from dragon_exp.runs.checkpoints import CARRIED, Checkpoint
from dragon_exp.runs.folder import check_format

CARRIED_FORMAT = 1
Packed = list[tuple[Tensor, ...]]  # each layer's state as it is stored, rows first


def snapshot_carried(carried: Packed, strategy: Strategy, copy: bool) -> Callable[[Path], None]:
    """A function that writes this rank's shard to a folder. Set `copy` if training continues."""
    tensors = {
        f"{layer}.{part}": x.to("cpu", copy=copy)
        for layer, parts in enumerate(carried)
        for part, x in enumerate(parts)
    }
    name = CARRIED.replace("*", str(strategy.global_rank))
    place = [[axis.start, axis.stop] for axis in _shard_ranges(strategy)]
    header = {"carried_format": CARRIED_FORMAT, "place": place}

    def write(folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save_tensors(tensors, folder / name, {"carried": json.dumps(header)})

    return write


def load_carried(strategy: Strategy, checkpoint: Checkpoint) -> Packed:
    mine = _shard_ranges(strategy)
    layers: dict[int, dict[int, Tensor]] = {}
    for path in sorted(checkpoint.path.glob(CARRIED)):
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["carried"])
            check_format(path, header["carried_format"], CARRIED_FORMAT)
            theirs = [range(*axis) for axis in header["place"]]
            shared = list(map(_overlap, mine, theirs))
            for key in file.keys() if all(shared) else []:
                layer, part = map(int, key.split("."))
                piece = file.get_slice(key)[_slices_within(shared, theirs)]
                parts = layers.setdefault(layer, {})
                if part not in parts:
                    shape = (*map(len, mine), *piece.shape[len(mine) :])
                    parts[part] = torch.empty(shape, dtype=piece.dtype, device=strategy.root_device)
                parts[part][_slices_within(shared, mine)] = piece
    return [tuple(x for _, x in sorted(layers[i].items())) for i in sorted(layers)]


def _shard_ranges(strategy: Strategy) -> list[range]:
    """This rank's range of rows, and of heads and neurons if the model can be split along them."""
    model = strategy.objective.model
    if not isinstance(model, Splittable) or not has_neuron_axes(model):
        return [strategy.rows]
    return [strategy.rows, model.share.heads, model.share.neurons]


def has_neuron_axes(model: Any) -> bool:
    """Whether every tensor of a `Splittable` model's state is [rows, heads, neurons, ...]."""
    axes = (len(model.share.heads), len(model.share.neurons))
    return all(x.shape[1:3] == axes for x in model.initial_state(1).layers)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _slices_within(part: list[range], whole: list[range]) -> tuple[slice, ...]:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, whole, strict=True)
    )
