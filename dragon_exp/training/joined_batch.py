"""A step's micro-batches as the one batch that callbacks expect."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from dragon_exp.step.gradients import MicroBatch


class JoinedBatch:
    """`batch` has this rank's rows. Micro-batches that differ in shape stay apart, in a list."""

    def __init__(self, parts: Sequence[MicroBatch], rows: int) -> None:
        """`rows` is the size of a micro-batch."""
        self._parts = parts
        data = [part.data for part in parts]
        self._is_joined = len(parts) > 1 and _can_join(data, rows)
        if self._is_joined:
            self.batch = tree_map(lambda *tensors: torch.cat(tensors), *data)
        else:
            self.batch = data if len(parts) > 1 else data[0]

    def split(self) -> list[MicroBatch]:
        """The micro-batches again, with whatever callbacks have changed in `batch`."""
        count = len(self._parts)
        if self._is_joined:
            leaves, structure = tree_flatten(self.batch)
            pieces = zip(*(leaf.tensor_split(count) for leaf in leaves), strict=True)
            data = [structure.unflatten(list(each)) for each in pieces]
        else:
            data = self.batch if count > 1 else [self.batch]
        return [part._replace(data=each) for part, each in zip(self._parts, data, strict=True)]


def _can_join(data: list[Any], rows: int) -> bool:
    leaves, structures = zip(*map(tree_flatten, data), strict=True)
    if any(structure != structures[0] for structure in structures):
        return False
    return all(
        isinstance(x, Tensor) and x.shape[:1] == (rows,) and x.shape == same[0].shape
        for same in zip(*leaves, strict=True)
        for x in same
    )
