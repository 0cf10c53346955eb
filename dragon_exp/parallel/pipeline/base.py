"""What all pipelines share: the split of the layers, gradient sums and validation.

A span is a range of consecutive stages of the model. Each rank runs one span, or several under
`interleaved`. A subclass supplies the schedule.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import DTYPES
from dragon_exp.models.contracts import Staged, Summarizing, require_intact
from dragon_exp.parallel.base import Strategy, require_of_layout
from dragon_exp.parallel.config import PipelineConfig
from dragon_exp.parallel.pipeline.summaries import SummaryCache, held_counts
from dragon_exp.step.contracts import PipelineTask, Task
from dragon_exp.step.gradients import MicroBatch, Sums, add_up


def cut_stages(layers: int, count: int) -> list[range]:
    """Split a model's stages into `count` spans. Earlier spans take the leftover layers.

    The first span also has the input stage, and the last the output stage.
    """
    sizes = [layers // count + (index < layers % count) for index in range(count)]
    sizes[0] += 1
    sizes[-1] += 1
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


class Traffic(NamedTuple):
    """Bytes between two spans for one micro-batch: the activations, and their gradient."""

    sent: int
    saved: int  # not sent, because the receiver had cached those summaries


class PipelineStrategy(Strategy):
    """Every rank reads its replica's rows itself, so only activations travel."""

    @classmethod
    def check_support(cls, config: Config, layout: Layout, model: nn.Module, task: Task) -> None:
        count = layout.stages * layout.virtual
        layers = len(model.stages()) - 2 if isinstance(model, Staged) else 0
        for holds, need in (
            (layers >= count, f"a model that offers stages(), with at least {count} layers"),
            (isinstance(task, PipelineTask), "a task that offers inputs() and score()"),
        ):
            require_of_layout(holds, layout, need)
        require_intact(model, Staged, f"parallel={layout.name}")
        if cast(PipelineConfig, config.parallel).cache_summaries:
            return
        if layout.virtual == 1:
            raise UsageError(
                f"parallel.cache_summaries has no effect under parallel={layout.name}, where a "
                "rank gets each summary once anyway. Remove it, or use parallel=interleaved."
            )
        if not isinstance(model, Summarizing) or not model.summaries_after(layers):
            raise UsageError(
                "parallel.cache_summaries has no effect on a model without summaries. Remove it, "
                "or set model.residual=block_attention."
            )

    def run_schedule(self, scale: float) -> None:
        """Call `forward_span` for each span and micro-batch, and run the backward passes."""
        raise NotImplementedError

    def distribute(self, model: nn.Module) -> dict[str, nn.Parameter]:
        layout, stages = self.layout, cast(Staged, model).stages()
        self.spans = cut_stages(len(stages) - 2, layout.stages * layout.virtual)
        self.own_spans = range(self.stage, len(self.spans), layout.stages)
        self.micro_batches = self.config.data.batch_size // layout.data // layout.micro_batch_size
        self._options = cast(PipelineConfig, self.config.parallel)
        cached = held_counts(model, self.spans, layout.stages)
        self._cache = SummaryCache(
            cached if self._options.cache_summaries else [0] * len(cached), layout.stages
        )
        self._traffic: dict[tuple[int, int], Traffic] = {}
        users: dict[str, set[int]] = {}
        for index, span in enumerate(self.spans):
            for name in (name for stage in span for name in stages[stage].parameters):
                users.setdefault(self.first_name(name), set()).add(index % layout.stages)
        self._holders = {name: tuple(sorted(holders)) for name, holders in users.items()}
        held = {}
        for name, parameter in model.named_parameters():
            if self.stage in self._holders.setdefault(name, (0,)):
                held[name] = parameter
            else:
                parameter.requires_grad_(False).data = parameter.new_empty(0)
        self.fill(model.parameters())
        model.to(self.root_device)
        # One all-reduce covers every stage and every replica that holds a parameter.
        self._groups = {
            holders: dist.new_group(
                [r for r in range(layout.world) if r % layout.stages in holders]
            )
            for holders in sorted(set(self._holders.values()))
        }
        return held

    def forward_span(self, index: int, x: Tensor | None, micro_batch: int, scale: float) -> Tensor:
        """The activations to send on, or the last span's loss. The first span ignores `x`."""
        with self.activation_context():
            out = self._pass(index, x if index else None, self._batches[micro_batch], micro_batch)
        if isinstance(out, Sums):
            self._sums[micro_batch] = out._replace(loss=out.loss.detach())
            out = out.loss * scale
        else:
            whole, out = out, self._cache.shorten(index, micro_batch, out)
            saved = whole.nbytes - out.nbytes
            self._traffic[index, micro_batch] = Traffic(2 * out.nbytes, 2 * saved)
        # The schedule runs a backward pass through the first span, even if it is all frozen.
        return out if out.requires_grad else out.requires_grad_().clone()

    def _pass(
        self, index: int, x: Tensor | None, batch: MicroBatch, micro_batch: int
    ) -> Tensor | Sums:
        narrow = self._options.transport_dtype
        if x is not None:
            x = self._cache.complete(index, micro_batch, x)
            x = x.float() if narrow else x
        out = self.objective.run_span(
            self.spans[index], x, batch, self.config.memory.recompute_every
        )
        if index == len(self.spans) - 1:
            return self.objective.score(out, batch)
        return (out.to(DTYPES[narrow]) if narrow else out).contiguous()

    def traffic(self) -> list[Traffic]:
        """The size of each message that this rank sent forward in the last step."""
        return list(self._traffic.values())

    def backward_passes(self, batches: Sequence[MicroBatch], scale: float) -> Sums:
        self._batches, self._sums = batches, dict[int, Sums]()
        self.run_schedule(scale)
        pending = []
        for name, parameter in self.parameters.items():
            if parameter.requires_grad and self.copies(name) > 1:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                group = self._groups[self._holders[name]]
                pending.append(dist.all_reduce(parameter.grad, group=group, async_op=True))
        for work in pending:
            work.wait()
        return add_up(self._sums.values(), self.root_device)

    def evaluate(self, batch: MicroBatch) -> Sums | None:
        """Bypasses the engines: they need fixed shapes, and the last batch may be smaller."""
        first = self.global_rank - self.stage
        previous, following = (first + (self.stage + by) % self.layout.stages for by in (-1, 1))
        for index in self.own_spans:
            out = self._pass(index, self._receive(previous) if index else None, batch, 0)
            if isinstance(out, Sums):
                return out
            out = self._cache.shorten(index, 0, out)
            dist.send_object_list([out.shape, out.dtype], following, self.ranks.control)
            dist.send(out, following)
        return None

    def _receive(self, source: int) -> Tensor:
        header: list[Any] = [None, None]
        dist.recv_object_list(header, source, self.ranks.control)
        x = torch.empty(header[0], dtype=header[1], device=self.root_device)
        dist.recv(x, source)
        return x

    def copies(self, name: str) -> int:
        return len(self._holders[name]) * self.layout.data

    def writer(self, name: str) -> int:
        return self._holders.get(self.first_name(name), (0,))[0]
