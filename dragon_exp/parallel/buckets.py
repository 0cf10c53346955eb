"""Sum the replicas' gradients in buckets, in a way that a CUDA graph can record.

torch's DDP cannot be recorded here: it needs eleven plain steps first, and it waits for the GPU
in every step in which a parameter is frozen.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from dragon_exp.errors import RunError
from dragon_exp.optim.lists import by_device_and_dtype
from dragon_exp.parallel.config import DdpConfig


class GradientBuckets:
    """Sends a bucket as soon as it is full, while the backward pass goes on.

    Every rank must compute its gradients in the same order, as ranks that replay one graph do.
    """

    def __init__(self, parameters: Iterable[Tensor], group: Any, options: DdpConfig) -> None:
        self.parameters, self.group, self.options = list(parameters), group, options
        self._seen: set[Tensor] = set()
        self._bucket: list[Tensor] = []  # parameters whose gradients have not been sent yet
        self._pending: list[tuple[Any, list[Tensor], list[Tensor]]] = []  # work, gradients, sums

    @contextmanager
    def summing(self) -> Iterator[None]:
        """The context of a step's last pass. On exit, each gradient is summed over the group."""
        self._seen, self._bucket, self._pending = set(), [], []
        with ExitStack() as hooks:
            for parameter in (p for p in self.parameters if p.requires_grad):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._add))
            yield
        for parameter in self.parameters:
            if parameter.grad is not None and parameter not in self._seen:  # from an earlier pass
                self._add(parameter)
        self._send()
        for work, gradients, sums in self._pending:
            work.wait()
            if gradients:
                torch._foreach_copy_(gradients, sums)
        self._pending = []

    def _add(self, parameter: Tensor) -> None:
        if parameter in self._seen:
            raise RunError(
                "A parameter got two gradients in one backward pass, and the first may have been "
                "sent already. Pass use_reentrant=False to torch's checkpoint."
            )
        self._seen.add(parameter)
        self._bucket.append(parameter)
        if sum(p.nbytes for p in self._bucket) >= self.options.bucket_cap_mb * 2**20:
            self._send()

    def _send(self) -> None:
        bucket, self._bucket = self._bucket, []
        for parameters in by_device_and_dtype(bucket):
            gradients = [cast(Tensor, p.grad) for p in parameters]
            flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
            work = dist.all_reduce(flat, group=self.group, async_op=True)
            parts = flat.split([p.numel() for p in parameters])
            sums = [part.view(p.shape) for part, p in zip(parts, parameters, strict=True)]
            if self.options.gradient_as_bucket_view:
                gradients = []
                for parameter, total in zip(parameters, sums, strict=True):
                    parameter.grad = total
            self._pending.append((work, gradients, sums))
