"""`gpipe` and `interleaved`, scheduled by torch.distributed.pipelining."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleaved1F1B

from dragon_exp.parallel.pipeline.base import PipelineStrategy


class _Span(nn.Module):
    def __init__(self, strategy: "TorchPipelineStrategy", index: int) -> None:
        super().__init__()
        self.strategy, self.index = strategy, index

    def forward(self, x: Tensor, micro_batch: Tensor) -> Tensor:
        return self.strategy.forward_span(self.index, x, int(micro_batch), self.strategy.scale)


class TorchPipelineStrategy(PipelineStrategy):
    def distribute(self, model: nn.Module) -> dict[str, nn.Parameter]:
        held = super().distribute(model)
        group = self.ranks.mesh(data=self.layout.data, stage=self.layout.stages).get_group("stage")
        stages: list[Any] = [
            PipelineStage(_Span(self, index), index, len(self.spans), self.root_device, group=group)
            for index in self.own_spans
        ]
        # The last span returns the loss. `scale_grads` would divide a shared gradient per span.
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        self._schedule = (
            ScheduleGPipe(stages[0], self.micro_batches, **options)
            if self.layout.virtual == 1
            else ScheduleInterleaved1F1B(stages, self.micro_batches, **options)
        )
        return held

    def run_schedule(self, scale: float) -> None:
        self.scale = scale
        # The schedule splits its arguments into micro-batches, and hands keywords to every span.
        numbers = torch.arange(self.micro_batches)
        inputs = [numbers] if self.stage == 0 else []
        self._schedule.step(*inputs, micro_batch=numbers, target=numbers, return_outputs=False)
