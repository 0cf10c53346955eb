"""Collectives with custom backward passes, for tensor parallelism."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Operation = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Operation, backward: Operation) -> Tensor:
        ctx.operation = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.operation(gradient), None, None


def paired(forward: Operation, backward: Operation) -> Operation:
    """An operation that does `forward` to its input and `backward` to its gradient."""
    return torch.compiler.disable(lambda x: _Paired.apply(x, forward, backward))


class Collectives:
    """Collectives over one group, without autograd. Tokens are on axis 1."""

    def __init__(self, group: Any) -> None:
        self.group, self.size, self.rank = group, group.size(), group.rank()

    def identity(self, x: Tensor) -> Tensor:
        return x.view_as(x)

    def all_reduce(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, op, group=self.group)
        return x

    def slice(self, x: Tensor, axis: int = 1) -> Tensor:
        return x.chunk(self.size, axis)[self.rank].clone(memory_format=torch.contiguous_format)

    def all_gather(self, x: Tensor, axis: int = 1) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), group=self.group)
        return torch.cat(parts, axis)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        parts = [part.contiguous() for part in x.chunk(self.size, 1)]
        out = torch.empty_like(parts[0])
        dist.reduce_scatter(out, parts, group=self.group)
        return out
