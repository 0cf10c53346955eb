"""Every rank holds the model, and the ranks add up their gradients once a step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dragon_exp.parallel.base import Strategy
from dragon_exp.parallel.buckets import GradientBuckets
from dragon_exp.parallel.config import DdpConfig
from dragon_exp.step.capture import uses_program
from dragon_exp.step.gradients import MicroBatch, Sums


class DdpStrategy(Strategy):
    """A step that can be captured uses `GradientBuckets`, and any other uses torch's DDP."""

    wrapper: Callable[..., Any] = DistributedDataParallel
    _buckets: GradientBuckets | None = None

    def data_group(self) -> Any:
        return None

    def wrap(self, model: nn.Module) -> dict[str, nn.Parameter]:
        parameters = super().wrap(model)
        config, options = self.config, cast(DdpConfig, self.config.parallel)
        if uses_program(config, self.layout, callbacks=[]):
            self._buckets = GradientBuckets(parameters.values(), self.data_group(), options)
            return parameters
        self.gradient_divisor = self.layout.data
        # Without find_unused_parameters, DDP waits for a gradient of every parameter.
        may_skip = config.model.has_own_code or config.task.has_own_code
        may_skip |= config.model.is_from_library
        may_skip |= any(g.freezes and not g.always_frozen for g in config.groups.values())
        self.runner = self._ddp = self.wrapper(
            self.objective,
            process_group=self.data_group(),
            bucket_cap_mb=options.bucket_cap_mb,
            gradient_as_bucket_view=options.gradient_as_bucket_view,
            find_unused_parameters=may_skip,
        )
        return parameters

    def backward_passes(self, batches: Sequence[MicroBatch], scale: float) -> Sums:
        # As torch's DDP does, give every replica the first one's buffers, such as a running mean.
        for name, buffer in self.objective.model.named_buffers() if self._buckets else ():
            if name in self.shapes:
                dist.broadcast(buffer, group=self.data_group(), group_src=0)
        return super().backward_passes(batches, scale)

    def pass_context(self, last: bool) -> AbstractContextManager[Any]:
        if self._buckets:
            return self._buckets.summing() if last else nullcontext()
        return nullcontext() if last else self._ddp.no_sync()

    def infer(self, data: Any, keys: Tensor | None = None) -> Any:
        return self.objective(data, keys)
