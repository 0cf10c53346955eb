"""The strategies that `plan` traces. Engines that cannot run on fake tensors have stand-ins."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from dragon_exp.config.layout import Layout, offloaded
from dragon_exp.config.schema import Config
from dragon_exp.optim.build import build_optimizer
from dragon_exp.parallel.base import Strategy, build_strategy
from dragon_exp.parallel.config import ZeroConfig
from dragon_exp.parallel.ddp import DdpStrategy
from dragon_exp.parallel.deepspeed.zero import bucket_size
from dragon_exp.parallel.pipeline.base import PipelineStrategy
from dragon_exp.parallel.pipeline.timeline import stage_order
from dragon_exp.parallel.ranks import Ranks
from dragon_exp.step.gradients import MicroBatch
from dragon_exp.tracing.fake_tensors import DEVICE, on_real_tensors
from dragon_exp.tracing.memory_tracker import MemoryTracker


def planned_strategy(config: Config, layout: Layout, rank: int, tracker: MemoryTracker) -> Strategy:
    ranks = _Ranks(DEVICE, rank, layout.world)
    if layout.stages > 1 or isinstance(config.parallel, ZeroConfig):
        fake = (FakePipeline if layout.stages > 1 else _FakeZero)(config, layout, ranks)
        fake.tracker = tracker
        return fake
    strategy = build_strategy(config, layout, ranks)
    if isinstance(strategy, DdpStrategy):
        strategy.wrapper = partial(_FakeDdp, tracker)
    return strategy


class _Ranks(Ranks):
    def mesh(self, **sizes: int) -> DeviceMesh:
        return on_real_tensors(super().mesh)(**sizes)  # it reads the ranks from a tensor


class _FakeDdp(nn.Module):
    """Stands in for DDP. Its buckets copy the gradients, and are reduced in a step's last pass."""

    def __init__(
        self, tracker: MemoryTracker, module: nn.Module, process_group: Any, **options: Any
    ) -> None:
        super().__init__()
        self.module, self.group, self.syncs = module, process_group, True
        self.as_views = options["gradient_as_bucket_view"]
        for parameter in (p for p in module.parameters() if p.requires_grad):
            bucket = torch.empty_like(parameter)
            tracker.mark("gradients", bucket)
            parameter.register_post_accumulate_grad_hook(partial(self._reduce, bucket))

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.syncs = False
        yield
        self.syncs = True

    def _reduce(self, bucket: Tensor, parameter: Tensor) -> None:
        if self.syncs:
            dist.all_reduce(bucket, group=self.group)
            if self.as_views:
                parameter.grad = bucket


class _FakeZero(Strategy):
    """Stands in for DeepSpeed's ZeRO, as an upper bound: stage 3 keeps all the weights gathered."""

    tracker: MemoryTracker

    def make_optimizer(self) -> torch.optim.Optimizer:
        self.level = cast(ZeroConfig, self.config.parallel).zero_stage
        home = "cpu" if "optimizer" in offloaded(self.config) else self.root_device
        self.slices = {
            name: nn.Parameter(torch.empty(-(-p.numel() // self.world_size), device=home))
            for name, p in self.parameters.items()
            if p.requires_grad
        }
        sizes = [p.numel() for p in self.parameters.values()]
        self.bucket = torch.empty(bucket_size(sizes), device=self.root_device)
        self.tracker.mark("gradients", self.bucket)
        return build_optimizer(self.config, self.slices, self.groups, [])

    def pass_context(self, last: bool) -> AbstractContextManager[Any]:
        self._reduces = last or self.level > 1
        return nullcontext()

    def run_backward(self, loss: Tensor) -> None:
        loss.backward()
        for name, part in self.slices.items() if self._reduces else ():
            parameter = self.parameters[name]
            if part.grad is None:
                part.grad = torch.empty_like(part)
            for collective in ["all_reduce"] if self.level < 3 else _STAGE_3:
                self.tracker.send(collective, parameter.nbytes, self.world_size)
            parameter.grad = None

    def gradients(self) -> list[tuple[Tensor, int]]:
        held = [part.grad for part in self.slices.values() if part.grad is not None]
        return [(gradient, 1) for gradient in held if gradient.device == self.root_device]

    def update(self) -> None:
        super().update()
        for name in self.slices if self.level < 3 else ():
            self.tracker.send("all_gather", self.parameters[name].nbytes, self.world_size)

    def held_tensors(self) -> list[Tensor]:
        return [*super().held_tensors(), *self.slices.values()]


_STAGE_3 = ["all_gather", "all_gather", "reduce_scatter"]  # in each pass


class FakePipeline(PipelineStrategy):
    """One pipeline rank, which follows its schedule alone and receives empty tensors."""

    tracker: MemoryTracker
    messages: Sequence[Tensor]  # on the host, in the shape of each span's output

    def run_schedule(self, scale: float) -> None:
        outputs: dict[tuple[int, int], Tensor] = {}
        for backward, span, micro_batch in stage_order(self.layout, self.stage, self.micro_batches):
            is_last = span == len(self.spans) - 1
            if backward:
                outputs.pop((span, micro_batch)).backward(None if is_last else self._message(span))
            else:
                x = self._message(span - 1).requires_grad_() if span else None
                outputs[span, micro_batch] = self.forward_span(span, x, micro_batch, scale)
            if span if backward else not is_last:
                self.tracker.sent["send"] += self.messages[span - backward].nbytes

    def span_output(self, span: int, x: Tensor | None, batch: MicroBatch) -> Tensor:
        """A span's output for one micro-batch."""
        self._batches = [batch]
        return self.forward_span(span, x, 0, 1.0)

    def evaluate(self, batch: MicroBatch) -> None:
        """A pipeline is never captured, so validation takes less than a step."""

    def _message(self, span: int) -> Tensor:
        return torch.empty_like(self.messages[span], device=self.root_device)
