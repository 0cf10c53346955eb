"""A streamed run's state in a checkpoint, whatever the layout, and back.

It may be larger than the model, so it never travels between ranks. Each writes the block that it
holds, with that block's place among the global batch's rows and the model's heads and neurons.
A rank of any other layout reads the parts of those blocks that are its own.
"""

import json
from pathlib import Path
from typing import NamedTuple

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


class Block(NamedTuple):
    name: str  # of its file
    tensors: dict[str, Tensor]  # by `layer.part`
    place: list[range]

    def write(self, folder: Path) -> None:
        place = [[axis.start, axis.stop] for axis in self.place]
        header = {"carried_format": CARRIED_FORMAT, "place": place}
        folder.mkdir(parents=True, exist_ok=True)
        save_tensors(self.tensors, folder / self.name, {"carried": json.dumps(header)})


def take_carried(carried: Packed, strategy: Strategy, copy: bool) -> Block:
    """This rank's block on the CPU. `copy` if training goes on meanwhile."""
    tensors = {
        f"{layer}.{part}": x.to("cpu", copy=copy)
        for layer, parts in enumerate(carried)
        for part, x in enumerate(parts)
    }
    return Block(CARRIED.replace("*", str(strategy.global_rank)), tensors, _place(strategy))


def load_carried(strategy: Strategy, checkpoint: Checkpoint) -> Packed:
    mine = _place(strategy)
    layers: dict[int, dict[int, Tensor]] = {}
    for path in sorted(checkpoint.path.glob(CARRIED)):
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["carried"])
            check_format(path, header["carried_format"], CARRIED_FORMAT)
            theirs = [range(*axis) for axis in header["place"]]
            shared = list(map(_overlap, mine, theirs))
            for key in file.keys() if all(shared) else []:
                layer, part = map(int, key.split("."))
                piece = file.get_slice(key)[_within(shared, theirs)]
                parts = layers.setdefault(layer, {})
                if part not in parts:
                    shape = (*map(len, mine), *piece.shape[len(mine) :])
                    parts[part] = torch.empty(shape, dtype=piece.dtype, device=strategy.root_device)
                parts[part][_within(shared, mine)] = piece
    return [tuple(x for _, x in sorted(layers[i].items())) for i in sorted(layers)]


def _place(strategy: Strategy) -> list[range]:
    """What this rank holds of the state's first axes: rows, and heads and neurons if it has any."""
    model = strategy.objective.model
    if not isinstance(model, Splittable):
        return [strategy.rows]
    return [strategy.rows, model.share.heads, model.share.neurons]


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(part: list[range], whole: list[range]) -> tuple[slice, ...]:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, whole, strict=True)
    )
