"""A process's rank and device, and the small messages that ranks exchange on the host."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import constants, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from dragon_exp.config.layout import Layout
from dragon_exp.errors import UsageError

T = TypeVar("T")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LONG_WAIT = timedelta(days=7)


@dataclass
class Ranks:
    """Messages use separate gloo groups, so they never wait for a GPU."""

    device: torch.device
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    control: Any = None  # None in a run with no process group
    long_wait: Any = None  # for waits that parallel.timeout_minutes does not limit

    @classmethod
    def alone(cls, layout: Layout) -> "Ranks":
        return cls(_device(layout, 0))

    @classmethod
    def join(
        cls, layout: Layout, rank: int, local_rank: int, address: str, minutes: float | None = None
    ) -> "Ranks":
        """Join the process group, unless an earlier job in this process has."""
        device = _device(layout, local_rank)
        if address.startswith("file:"):  # we started the ranks, all on this machine
            os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        if dist.is_initialized() and layout.backend not in dist.get_backend_config():
            raise UsageError(
                f"This process has joined a group on {dist.get_backend()}, and this run needs "
                f"{layout.backend}. Start it in a launch of its own."
            )
        _set_timeout(minutes)
        if not dist.is_initialized():
            dist.init_process_group(layout.backend, address, rank=rank, world_size=layout.world)
        long_wait = dist.new_group(backend="gloo", timeout=_LONG_WAIT)
        control = dist.new_group(backend="gloo")
        return cls(device, rank, layout.world, local_rank, control, long_wait)

    @cached_property
    def writers(self) -> Any:
        """The group for the threads that write checkpoints. All ranks must call this together."""
        return None if self.control is None else dist.new_group(backend="gloo", timeout=_LONG_WAIT)

    def mesh(self, **sizes: int) -> DeviceMesh:
        """A device mesh of all ranks; the last axis varies fastest. All ranks must call this."""
        shape, names = tuple(sizes.values()), tuple(sizes)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=names)

    def wait_for_all(self) -> None:
        """A barrier for after work that may outlast the timeout on one rank, such as a save."""
        if self.world > 1:
            dist.all_reduce(torch.zeros(1), group=self.long_wait)

    def all_max(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.world == 1:
            return list(values)
        maxima = torch.tensor(values)
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self.control)
        return maxima.tolist()

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        values = [value] * self.world if self.rank == 0 else []
        if self.world > 1:
            dist.gather_object(value, values or None, dst=0, group=self.control)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.world > 1:
            dist.broadcast_object_list(box, source, self.control)
        return box[0]


def _set_timeout(minutes: float | None) -> None:
    """Give every group this timeout, or torch's own.

    A subgroup does not inherit the world's timeout, and DeepSpeed makes its groups with none. So
    this sets torch's defaults, which are not public. tests/launch/test_clusters.py fails if
    they move.
    """
    c10d: Any = distributed_c10d
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        setattr(c10d, name, timedelta(minutes=minutes) if minutes else getattr(constants, name))
    if dist.is_initialized():
        c10d._set_pg_timeout(c10d._get_default_timeout(dist.get_backend()))


def _device(layout: Layout, local_rank: int) -> torch.device:
    if layout.accelerator != "cuda":
        return torch.device(layout.accelerator)
    # Ranks share a GPU on gloo, and SLURM may show each rank only its own.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
