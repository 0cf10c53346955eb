"""Weights that never train are written once a run. Later checkpoints hard-link that file.

Each checkpoint is still a whole folder, which can be copied or removed without the others.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from dragon_exp.checkpoint.tensors import TIED, save_tensors
from dragon_exp.parallel.base import Strategy
from dragon_exp.runs.checkpoints import list_checkpoints

LEAST_VALUES = 2**22  # below this, the weights that groups freeze stay in the model's own file


def frozen_names(strategy: Strategy) -> set[str]:
    """The parameters that a checkpoint keeps apart. Every rank gets the same names."""
    groups = strategy.groups
    by_groups = {name for name in groups.owners if groups.config_of(name).always_frozen}
    is_small = sum(groups.sizes[name] for name in by_groups) < LEAST_VALUES
    return groups.fixed | (set() if is_small else by_groups)


def write_frozen(
    folder: Path, snapshot: Mapping[str, Tensor], aliases: Mapping[str, str], rank: int | None
) -> None:
    """Write the snapshot's `frozen/` tensors, or link to the last checkpoint's file of them.

    `rank` is None if one rank writes for all. The files are compared, since a user's callback may
    change a weight that the optimizer leaves alone.
    """
    tensors = {k.partition("/")[2]: x for k, x in snapshot.items() if k.startswith("frozen/")}
    if not tensors:
        return
    header = {TIED: json.dumps({name: to for name, to in aliases.items() if to in tensors})}
    file = folder / ("frozen.safetensors" if rank is None else f"frozen-{rank:05d}.safetensors")
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in list_checkpoints(folder.parent)[-1:]:
        with suppress(OSError, SafetensorError):  # it is damaged, or this disk has no hard links
            if _holds(earlier.path / file.name, tensors, header):
                return file.hardlink_to(earlier.path / file.name)
    save_tensors(tensors, file, header)


def _holds(path: Path, tensors: Mapping[str, Tensor], header: dict[str, str]) -> bool:
    with safe_open(path, "pt") as file:
        is_alike = set(file.keys()) == tensors.keys() and file.metadata() == header
        return is_alike and all(file.get_tensor(name).equal(x) for name, x in tensors.items())
