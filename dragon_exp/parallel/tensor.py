"""Tensor parallelism: the neuron axis is split, alone or under DDP or FSDP."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh

from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.models.contracts import Share, Splittable, require_intact
from dragon_exp.optim.optimizers import local
from dragon_exp.parallel.base import Strategy, require_of_layout
from dragon_exp.parallel.collectives import Collectives, paired
from dragon_exp.parallel.config import TensorConfig
from dragon_exp.parallel.ddp import DdpStrategy
from dragon_exp.parallel.fsdp import FsdpStrategy
from dragon_exp.step.contracts import Task
from dragon_exp.step.gradients import MicroBatch, Sums


class TensorStrategy(Strategy):
    """A split parameter is a plain, smaller tensor, which DDP or FSDP takes as it is."""

    @classmethod
    def check_support(cls, config: Config, layout: Layout, model: nn.Module, task: Task) -> None:
        is_splittable = isinstance(model, Splittable)
        require_of_layout(is_splittable, layout, "a model that offers split_axes() and share")
        require_intact(model, Splittable, f"parallel={layout.name}")
        share, options = cast(Splittable, model).share, cast(TensorConfig, config.parallel)
        options.check_split(layout.tensor, len(share.heads), len(share.neurons))
        super().check_support(config, layout, model, task)

    @cached_property
    def mesh(self) -> DeviceMesh:
        return self.ranks.mesh(data=self.layout.data, tensor=self.layout.tensor)

    def wrap(self, model: nn.Module) -> dict[str, nn.Parameter]:
        splittable = cast(Splittable, model)
        self._options = cast(TensorConfig, self.config.parallel)
        self._peers = Collectives(self.mesh.get_group("tensor"))
        self._axes = splittable.split_axes()
        for name in self._axes:
            parameter = model.get_parameter(name)
            parameter.data = self._cut(name, parameter.data)
        splittable.share = self._share(splittable.share)
        return super().wrap(model)

    def _share(self, everything: Share) -> Share:
        peers, heads, neurons = self._peers, everything.heads, everything.neurons
        cuts_heads = self._options.partition == "contiguous"
        size = len(neurons if cuts_heads else heads) // peers.size
        held = range(peers.rank * size, (peers.rank + 1) * size)
        hooks: dict[str, Any] = {
            "replicate": paired(peers.identity, peers.all_reduce),
            "enter": paired(peers.identity, peers.all_reduce),
            "leave": paired(peers.all_reduce, peers.identity),
            "total": torch.compiler.disable(peers.all_reduce),
            "largest": torch.compiler.disable(partial(peers.all_reduce, op=ReduceOp.MAX)),
        }
        if self._options.sequence_parallel:
            hooks |= {
                "scatter": paired(peers.slice, peers.all_gather),
                "enter": paired(peers.all_gather, peers.reduce_scatter),
                "leave": paired(peers.reduce_scatter, peers.all_gather),
                "gather": paired(peers.all_gather, peers.slice),
                # `backward_passes` averages over the ranks; this factor turns that into a sum.
                "per_token": paired(peers.identity, lambda gradient: gradient * peers.size),
                "token_ranks": peers.size,
            }
        if cuts_heads:
            hooks["sum_over_head"] = paired(peers.all_reduce, peers.all_reduce)
            return Share(heads, held, **hooks)
        return Share(held, neurons, **hooks)

    def _axis(self, name: str) -> int:
        axes = self._axes[name]
        return axes.neuron if self._options.partition == "contiguous" else axes.head

    def _cut(self, name: str, whole: Tensor) -> Tensor:
        part = self._peers.slice(whole.reshape(self._axes[name].shape), self._axis(name))
        # The decoder stores its heads and neurons on one axis, so its part does too.
        head = self._axes[name].head
        return part if whole.ndim == part.ndim else part.flatten(head, head + 1)

    def backward_passes(self, batches: Sequence[MicroBatch], scale: float) -> Sums:
        sums = super().backward_passes(batches, scale)
        # Unsplit parameters get the same gradient on each rank, but a GPU may round differently.
        for name, parameter in self.parameters.items():
            if name not in self._axes and parameter.grad is not None:
                gradient = local(parameter.grad)
                total = self._peers.all_reduce(gradient.to(self.root_device))
                gradient.copy_(total / self._peers.size)
        return sums

    def copies(self, name: str) -> int:
        return super().copies(name) // (self.layout.tensor if name in self._axes else 1)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        tensor = super().whole(name, tensor)
        if name not in self._axes:
            return tensor
        shape = list(self._axes[name].shape)
        shape[self._axis(name)] //= self.layout.tensor
        gathered = self._peers.all_gather(tensor.reshape(shape), self._axis(name))
        return gathered.view(self.shapes[name])

    def unsharded_part(self, name: str, whole: Tensor) -> Tensor:
        return self._cut(name, whole) if name in self._axes else whole


class TensorDdpStrategy(TensorStrategy, DdpStrategy):
    def data_group(self) -> Any:
        return self.mesh.get_group("data")


class TensorFsdpStrategy(TensorStrategy, FsdpStrategy):
    def data_mesh(self) -> DeviceMesh:
        return self.mesh["data"]
