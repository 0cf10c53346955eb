"""FSDP2: weights, gradients and optimizer state are sharded.

A layer with parameters of its own is gathered for each pass through it. The other parameters,
which in a Dragon are all of them, are gathered once a step, and their gradients reduced once.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard

from dragon_exp.hardware.devices import DTYPES
from dragon_exp.models.contracts import Layered, Staged
from dragon_exp.optim.optimizers import local
from dragon_exp.parallel.base import Strategy
from dragon_exp.parallel.collectives import Collectives
from dragon_exp.parallel.config import FsdpConfig
from dragon_exp.step.gradients import MicroBatch, Sums


class FsdpStrategy(Strategy):
    """Runs `fsdp`, and `hsdp`, whose mesh also has an axis of replicas."""

    def data_mesh(self) -> DeviceMesh:
        replicas, shard = self.layout.data // self.layout.shard, self.layout.shard
        if replicas == 1:
            return self.ranks.mesh(shard=shard)
        return self.ranks.mesh(replica=replicas, shard=shard)

    def wrap(self, model: nn.Module) -> dict[str, nn.Parameter]:
        options = cast(FsdpConfig, self.config.parallel)
        self._reduces_exactly = options.reduce_dtype is None
        self.gradient_divisor, self._mesh = self.layout.data, self.data_mesh()
        self._scalars = [p for p in model.parameters() if p.ndim == 0]  # FSDP cannot shard these
        self.fill(self._scalars)
        for scalar in self._scalars:
            scalar.data = scalar.data.to(self.root_device)
        on_host = CPUOffloadPolicy(pin_memory=self.root_device.type == "cuda")
        shard = partial(
            fully_shard,
            mesh=self._mesh,
            shard_placement_fn=self._placement,
            offload_policy=on_host if "parameters" in self.offloaded else OffloadPolicy(),
            ignored_params=set(self._scalars),
            mp_policy=MixedPrecisionPolicy(
                param_dtype=DTYPES[options.param_dtype] if options.param_dtype else None,
                reduce_dtype=DTYPES[options.reduce_dtype or "fp32"],
                cast_forward_inputs=False,
            ),
        )
        for layer in _separate_layers(model):
            self.fill(layer.parameters())  # one layer at a time, as a pass gathers them
            shard(layer, reshard_after_forward=options.reshard_after_forward)
        self.fill(model.parameters())
        self._root = shard(self.objective, reshard_after_forward=False)
        return dict(model.named_parameters())

    def pass_context(self, last: bool) -> AbstractContextManager[Any]:
        self._root.set_reshard_after_backward(last, recurse=False)
        # Unreduced gradients accumulate in reduce_dtype, and bf16 would lose the small ones.
        if self._reduces_exactly:
            self._root.set_requires_gradient_sync(last, recurse=False)
            self._root.set_requires_all_reduce(last)  # among hsdp's replicas, for layers too
        return nullcontext()

    def _placement(self, parameter: nn.Parameter) -> Shard:
        """Shard the longest axis that divides evenly. FSDP's default, axis 0, is Dragon's heads."""
        even = [axis for axis, size in enumerate(parameter.shape) if size % self.layout.shard == 0]
        return Shard(max(even, key=parameter.size, default=0))

    def backward_passes(self, batches: Sequence[MicroBatch], scale: float) -> Sums:
        sums = super().backward_passes(batches, scale)
        for scalar in self._scalars:
            for group in self._mesh.get_all_groups() if scalar.grad is not None else []:
                dist.all_reduce(cast(Tensor, scalar.grad).div_(group.size()), group=group)
        return sums

    def release(self) -> None:
        # Weights that a forward pass left gathered would miss a freeze or a thaw.
        for module in self.objective.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def copies(self, name: str) -> int:
        shards = self.layout.shard if isinstance(self.parameters[name], DTensor) else 1
        return super().copies(name) // shards

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        # A plain all-gather: DTensor's own crashes when ranks share a GPU on gloo.
        axis, part = cast(Shard, tensor.placements[-1]).dim, tensor.to_local().to(self.root_device)
        missing = -(-tensor.shape[axis] // self.layout.shard) - part.shape[axis]
        padded = F.pad(part, (0, 0) * (part.ndim - 1 - axis) + (0, missing))
        peers = Collectives(self._mesh.get_all_groups()[-1])
        return peers.all_gather(padded, axis).narrow(axis, 0, tensor.shape[axis])

    def part(self, name: str, whole: Tensor) -> Tensor:
        like = self.parameters[name]
        if not isinstance(like, DTensor):
            return super().part(name, whole)
        # DTensor's own ways to cut a tensor leave the part on the GPU, even if it is offloaded.
        whole, part = self.unsharded_part(name, whole), torch.empty_like(like, dtype=whole.dtype)
        axis, held = cast(Shard, like.placements[-1]).dim, local(part)
        start = -(-whole.shape[axis] // self.layout.shard) * self._mesh.get_all_groups()[-1].rank()
        held.copy_(whole.narrow(axis, min(start, whole.shape[axis]), held.shape[axis]))
        return part


def _separate_layers(model: nn.Module) -> list[nn.Module]:
    """Layers that are modules with parameters of their own, so they can be gathered one by one."""
    runs = [stage.run for stage in model.stages()] if isinstance(model, Staged) else []
    layers = [run for run in runs if isinstance(run, nn.Module)]
    if isinstance(model, Layered) and not runs:
        layers = list(model.layer_modules())
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    return [layer for layer in layers if all(uses[id(p)] == 1 for p in layer.parameters())]
