"""Copy weights and optimizer state out of any layout by parameter name, and load them back."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dragon_exp.checkpoint.frozen import frozen_names
from dragon_exp.checkpoint.tensors import Reader
from dragon_exp.errors import RunError
from dragon_exp.hardware.devices import host_copy
from dragon_exp.parallel.base import Strategy
from dragon_exp.runs.checkpoints import Checkpoint

_NUMBERS = {"int": int, "float": float, "bool": bool}


def _named_state(
    strategy: Strategy, averaged: Mapping[str, Tensor] | None
) -> Iterator[tuple[str, str, Tensor]]:
    """(key, parameter's name, whole tensor) for the weights and the optimizer's state."""
    frozen = frozen_names(strategy)
    for name, tensor in strategy.whole_weights():
        if name in frozen:
            yield f"frozen/{name}", name, tensor
        elif strategy.first_name(name) not in frozen:
            yield f"{'model' if averaged is None else 'training'}/{name}", name, tensor
    for name, tensor in (averaged or {}).items():
        owner = strategy.first_name(name)
        whole = strategy.whole(owner, tensor.detach()) if owner in strategy.parameters else tensor
        if owner not in frozen or not whole.equal(strategy.whole_weight(owner).to(whole)):
            yield f"model/{name}", name, whole
    for name in strategy.parameters:
        optimized = strategy.optimized(name)
        for key, value in sorted(strategy.optimizer.state.get(optimized, {}).items()):
            if type(value) in _NUMBERS.values():
                number = torch.tensor(value, dtype=torch.float64)
                yield f"optimizer/{name}/{key}:{type(value).__name__}", name, number
            elif isinstance(value, Tensor):
                is_part = key != "step" and value.shape == optimized.shape
                tensor = strategy.whole(name, value) if is_part else value
                yield f"optimizer/{name}/{key}", name, tensor
            elif value is not None:
                raise RunError(f"The optimizer's state {key!r} is not a tensor or a number.")


def take_snapshot(
    strategy: Strategy, sharded: bool, averaged: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], bool]:
    """Copies on the CPU of what this rank is to write, and whether the weights are finite.

    `averaged` is like `Strategy.held_weights`. It is saved as the checkpoint's model.
    """
    ranks, mine, finite = strategy.ranks, dict[str, Tensor](), True
    # A pipeline's ranks hold different tensors already; elsewhere each takes a slice of every one.
    sliced = sharded and ranks.world > 1 and strategy.layout.stages == 1
    mesh = DeviceMesh.from_group(ranks.control, "cpu") if sliced else None
    for index, (key, name, tensor) in enumerate(_named_state(strategy, averaged)):
        writes, is_frozen = strategy.writer(name) == ranks.rank, key.startswith("frozen/")
        if sliced and is_frozen:  # these stay whole, and the ranks take turns
            writes = index % ranks.world == ranks.rank
        if writes and name in strategy.groups.owners and not key.startswith("optimizer/"):
            finite &= bool(tensor.isfinite().all())
        if mesh and not is_frozen and tensor.numel() >= ranks.world and tensor.ndim:
            mine[key] = _slice(tensor, mesh, ranks.rank)
        elif writes:
            mine[key] = host_copy(tensor)
    if not sharded:
        mine = _gather_to_rank_zero(strategy, mine)
    return mine, not ranks.all_max([not finite])[0]


def gather_weights(strategy: Strategy) -> dict[str, Tensor]:
    """The whole state dict on rank 0's CPU, and an empty one elsewhere."""
    weights = strategy.whole_weights()
    mine = {
        name: host_copy(x) for name, x in weights if strategy.writer(name) == strategy.global_rank
    }
    return _gather_to_rank_zero(strategy, mine)


def load_optimizer(strategy: Strategy, reader: Reader) -> None:
    """Each rank reads a whole tensor at a time, and keeps its part."""
    for path in reader.shapes("optimizer"):
        name, _, key = path.rpartition("/")
        if name not in strategy.parameters or strategy.groups.config_of(name).always_frozen:
            continue  # another rank has it, or a fork has frozen it for good
        stored = reader.read("optimizer", path)
        key, _, number = key.partition(":")
        optimized = strategy.optimized(name)
        value: Any
        if number:
            value = _NUMBERS[number](stored.item())
        elif key != "step" and stored.shape == strategy.shapes[name]:
            value = strategy.part(name, stored)
        else:
            value = stored.to(optimized.device)
        strategy.optimizer.state[optimized][key] = value


def _gather_to_rank_zero(strategy: Strategy, mine: dict[str, Tensor]) -> dict[str, Tensor]:
    """Every rank's tensors on rank 0. They travel one at a time, so no rank makes a second copy."""
    ranks = strategy.ranks
    listings = ranks.gather({key: (x.shape, x.dtype) for key, x in mine.items()})
    if not strategy.is_global_zero:
        for tensor in mine.values():
            dist.send(tensor, 0, ranks.control)
        return {}
    for sender, listing in enumerate(listings[1:], start=1):
        for key, (shape, dtype) in listing.items():
            mine[key] = torch.empty(shape, dtype=dtype)
            dist.recv(mine[key], sender, ranks.control)
    return mine


def _slice(whole: Tensor, mesh: DeviceMesh, rank: int) -> DTensor:
    axis = max(range(whole.ndim), key=whole.size)
    size = -(-whole.shape[axis] // mesh.size())
    start = min(rank * size, whole.shape[axis])
    part = host_copy(whole.narrow(axis, start, min(size, whole.shape[axis] - start)))
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(axis)], shape=whole.shape, stride=stride)


@runtime_checkable
class HasRankState(Protocol):
    """A task with state that is too large to send to rank 0, so each rank saves its own part."""

    def snapshot_rank_state(self, strategy: Strategy, copy: bool) -> Callable[[Path], None] | None:
        """A function that writes this rank's part to a folder. With `copy`, it writes a copy.

        `copy` is set when training continues during the write.
        """

    def load_rank_state(self, strategy: Strategy, checkpoint: Checkpoint) -> None:
        """Read this rank's part, from files that any layout may have written."""
