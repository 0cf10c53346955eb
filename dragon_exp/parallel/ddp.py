"""Every rank holds the model, and torch's DDP averages the gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dragon_exp.config.fields import Custom
from dragon_exp.config.parallel import DdpConfig
from dragon_exp.parallel.base import Strategy


class DdpStrategy(Strategy):
    wrapper: Callable[..., Any] = DistributedDataParallel

    def data_group(self) -> Any:
        return None

    def wrap(self, model: nn.Module) -> dict[str, nn.Parameter]:
        parameters = super().wrap(model)
        config, options = self.config, cast(DdpConfig, self.config.parallel)
        self.gradient_divisor = self.layout.data
        # DDP waits for every gradient, unless told to search each pass's graph.
        may_skip = isinstance(config.model, Custom) or isinstance(config.task, Custom)
        may_skip |= any(g.freezes and not g.always_frozen for g in config.groups.values())
        self.runner = self._ddp = self.wrapper(
            self.objective,
            process_group=self.data_group(),
            bucket_cap_mb=options.bucket_cap_mb,
            gradient_as_bucket_view=options.gradient_as_bucket_view,
            find_unused_parameters=may_skip,
        )
        return parameters

    def pass_context(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._ddp.no_sync()

    def infer(self, data: Any, keys: Tensor | None = None) -> Any:
        return self.objective(data, keys)
