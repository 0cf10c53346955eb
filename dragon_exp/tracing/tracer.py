"""Run a rank's steps on fake tensors, and count what they hold, compute and send."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from dragon_exp.config.layout import Layout
from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.hardware.devices import to_device
from dragon_exp.models.base import evaluating
from dragon_exp.models.build import construct
from dragon_exp.optim.build import apply_settings
from dragon_exp.parallel.base import Strategy
from dragon_exp.step.contracts import Committing, Preparing
from dragon_exp.step.gradients import MicroBatch
from dragon_exp.step.objective import build_task
from dragon_exp.step.stepper import Stepper
from dragon_exp.tracing.allocator import ALIGNMENT
from dragon_exp.tracing.fake_tensors import (
    DEVICE,
    UntraceableError,
    fake_copy,
    fake_mode,
    fake_process_group,
)
from dragon_exp.tracing.memory_tracker import KINDS, MemoryTracker, tensors_in
from dragon_exp.tracing.strategies import FakePipeline, planned_strategy
from dragon_exp.training.fit import attach_model

PHASES = ("setup", "prepare", "forward", "backward", "update", "validation")
MESSAGES = ("all_reduce", "all_gather", "reduce_scatter", "send")


class Usage(NamedTuple):
    """What one rank holds, sends and computes in a step after the first."""

    peaks: np.ndarray  # [PHASES, KINDS]: bytes at each phase's fullest moment
    most: np.ndarray  # [KINDS]: each kind's own peak
    reserved: np.ndarray  # [2]: the most that CUDA's allocator would hold, uncaptured and captured
    host: np.ndarray  # []: the most in tensors on the host
    sent: np.ndarray  # [MESSAGES]: bytes
    flops: np.ndarray  # []: of the products that torch has a formula for


class Tracer:
    """Traces a config, and any variant of it that has the same model and data."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.dataset, self.vocab_size = dataset, getattr(dataset, "vocab_size", None)
        self.real_model: nn.Module | None = None
        self.task_carries = False
        with suppress(UntraceableError), fake_mode("cpu"):
            self.task_carries = isinstance(build_task(config, dataset), Preparing | Committing)
        try:
            with fake_mode("cpu"):
                construct(config.model, self.vocab_size)
        except UntraceableError:  # its constructor reads a tensor's values
            self.real_model = construct(config.model, self.vocab_size)

    def usages(self, config: Config, layout: Layout) -> list[Usage]:
        """The usage of each pipeline stage, or of rank 0 if there is no pipeline."""
        count = config.data.batch_size // layout.data // layout.micro_batch_size

        def by_count(length: int | None = None) -> list[Usage]:
            trace = partial(self.trace, config, layout, length=length)
            if not self._holds_each_pass(layout):
                return trace(count)
            return _extrapolate(trace, 2 * layout.stages, 3 * layout.stages, count)

        # The recurrent executor runs operators for each token, and would take minutes to trace.
        is_slow, seq_len = config.model.executor == "recurrent", config.data.seq_len
        if is_slow and seq_len and not getattr(config.task, "chunk", 0):
            return _extrapolate(by_count, 8 * layout.tensor, 16 * layout.tensor, seq_len)
        return by_count()

    def trace(
        self, config: Config, layout: Layout, count: int, length: int | None = None
    ) -> list[Usage]:
        """Trace steps of `count` micro-batches, or only updates if it is 0. `length` cuts rows."""
        config, size, found = copy.deepcopy(config), layout.micro_batch_size, []
        keeps = self._holds_each_pass(layout)
        config.data.batch_size = max(1, count) * size * layout.data
        rows = self.dataset.batch(0, range(size))
        held_out = self.dataset.validation_batch(range(min(size, self.dataset.validation_rows)))
        if length is not None:
            config.data.seq_len = length
            rows, held_out = tree_map(lambda x: x[:, :length], (rows, held_out))
        with fake_mode(layout.accelerator):
            sends = layout.stages > 1 and count
            messages = self._span_outputs(config, layout, rows) if sends else []
            for stage in range(layout.stages):
                tracker = MemoryTracker(ALIGNMENT if layout.accelerator == "cuda" else 1)
                with _process_group(layout, stage), tracker.recording():
                    strategy = self.build_rank(config, layout, tracker, stage)
                    if isinstance(strategy, FakePipeline):
                        strategy.messages = messages
                    found.append(_trace_rank(strategy, tracker, [rows] * count, held_out, keeps))
        return found

    def _holds_each_pass(self, layout: Layout) -> bool:
        """Whether the task or the layout holds something of each pass until the step ends."""
        return self.task_carries or layout.stages > 1

    def build_rank(
        self, config: Config, layout: Layout, tracker: MemoryTracker, rank: int = 0
    ) -> Strategy:
        """Inside `fake_mode`: a rank as `fit` would build it, but not compiled."""
        config, real = copy.deepcopy(config), self.real_model
        config.trainer.compile = False
        model = construct(config.model, self.vocab_size) if real is None else fake_copy(real)
        strategy = planned_strategy(config, layout, rank, tracker)
        attach_model(strategy, self.dataset, model)
        return strategy

    def _span_outputs(self, config: Config, layout: Layout, rows: Any) -> list[Tensor]:
        """Empty tensors in the shape of each span's output, found by running one micro-batch."""
        with _process_group(layout, 0):
            stages: list[Any] = [
                self.build_rank(config, layout, MemoryTracker(), rank)
                for rank in range(layout.stages)
            ]
        batch, outputs = prepare_passes(stages[0], 0, [rows])[0], list[Tensor | None]([None])
        for span in range(layout.stages * layout.virtual - 1):
            outputs.append(stages[span % layout.stages].span_output(span, outputs[-1], batch))
        return [torch.empty_like(x, device="cpu") for x in outputs if x is not None]


def _extrapolate(
    trace: Callable[[int], list[Usage]], few: int, more: int, wanted: int
) -> list[Usage]:
    """Usage grows linearly with micro-batches or tokens, so two short traces predict a long one."""
    if wanted <= more:
        return trace(wanted)
    times, found = (wanted - few) / (more - few), []
    for short, long in zip(trace(few), trace(more), strict=True):
        usage = Usage(*(a + (b - a) * times for a, b in zip(short, long, strict=True)))
        # If a peak has moved between the two, a kind may seem to shrink to less than nothing.
        peaks = usage.peaks.clip(0)
        peaks *= usage.peaks.sum(1, keepdims=True) / peaks.sum(1, keepdims=True).clip(1)
        found.append(usage._replace(peaks=peaks.round()))
    return found


def _process_group(layout: Layout, rank: int) -> AbstractContextManager[None]:
    return nullcontext() if layout.name == "single" else fake_process_group(rank, layout.world)


def prepare_passes(strategy: Strategy, step: int, batches: Sequence[Any]) -> list[MicroBatch]:
    """Where `prepare_step` reads values, a task may offer `sketch_step`, which reads none."""
    batches, task = to_device(list(batches), DEVICE), strategy.objective.task
    if isinstance(task, Preparing):
        batches = getattr(task, "sketch_step", task.prepare_step)(step, batches, strategy)
    keys = torch.empty(strategy.layout.micro_batch_size, dtype=torch.int32, device=DEVICE)
    return [MicroBatch(batch, keys) for batch in batches]


def _trace_rank(
    strategy: Strategy, tracker: MemoryTracker, batches: list[Any], held_out: Any, keeps: bool
) -> Usage:
    """Trace two rounds of steps, since the first creates the optimizer's and the task's state.

    If nothing `keeps` a part of each pass, rounds of one and of two passes predict any number.
    """

    def validate() -> None:
        tracker.phase = "validation"
        if batches and not hasattr(strategy.objective.task, "sketch_step"):
            with torch.no_grad(), evaluating(strategy.objective):
                strategy.evaluate(MicroBatch(to_device(held_out, DEVICE)))
            strategy.release()

    validate()
    steps, work, is_short = itertools.count(), [], len(batches) > 2 and not keeps
    for passes in (1, 2) if is_short else (None, None):
        for like in _peak_steps(strategy):
            start = len(tracker.blocks)
            tracker.flops, tracker.sent = 0, Counter()
            strategy.set_trainable(strategy.groups.trainable(like))
            apply_settings(strategy.optimizer, strategy.config, like)
            if batches:
                _step(strategy, tracker, next(steps), batches, passes)
            else:
                _update_alone(strategy, tracker)
        work.append(np.array([tracker.flops, *(tracker.sent[name] for name in MESSAGES)], float))
    flops, *sent = work[1] + (work[1] - work[0]) * (len(batches) - 2) * is_short
    tracker.mark("weights", [strategy.held_tensors(), list(strategy.objective.buffers())])
    tracker.mark("optimizer", list(strategy.optimizer.state.values()))
    tracker.mark_remaining("state")

    validate()

    history, phases = tracker.history(), np.array([block.phase for block in tracker.blocks])
    peaks = np.zeros((len(PHASES), len(KINDS)), dtype=np.int64)
    for row, phase in zip(peaks, PHASES, strict=True):
        if len(moments := history[phases == phase]):
            row[:] = moments[moments.sum(1).argmax()]
    host = tracker.history(on_device=False)[phases != "setup"].sum(1).max(initial=0)
    reserved = [tracker.reserved(None), tracker.reserved(start)]
    return Usage(peaks, history.max(0), *map(np.array, (reserved, host, sent, flops)))


def _step(
    strategy: Strategy, tracker: MemoryTracker, step: int, batches: list[Any], most: int | None
) -> None:
    """Like `Experiment.training_step`, but it runs only the first `most` micro-batches."""
    tracker.phase = "prepare"
    passes = prepare_passes(strategy, step, batches[:most])
    size = sum(x.nbytes for x in tensors_in(batches[0])) * len(batches[most:]) if most else 0
    other_batches = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    tracker.mark("activations", other_batches)
    tracker.phase, start = "passes", len(tracker.blocks)

    def before_update() -> None:
        tracker.mark("gradients", strategy.gradients())
        tracker.mark_remaining("state", since=start)
        tracker.phase = "update"

    stepper = Stepper(strategy.config, strategy.objective, reads_values=False)
    stepper.take(strategy, step, passes, before_update)


def _update_alone(strategy: Strategy, tracker: MemoryTracker) -> None:
    tracker.phase = "update"
    for group in strategy.optimizer.param_groups:
        for parameter in (p for p in group["params"] if p.requires_grad):
            parameter.grad = torch.empty_like(parameter)
            tracker.mark("gradients", parameter.grad)
    strategy.update()


def _peak_steps(strategy: Strategy) -> list[int]:
    """Step 0 and each thaw, except where another of them trains a superset of the parameters."""
    groups, end = strategy.groups, strategy.config.trainer.max_steps
    thaws = {0, *(group.freeze_until or 0 for group in groups.configs.values())}
    sets = {frozenset(groups.trainable(step)): step for step in sorted(thaws) if step < end}
    return [step for names, step in sets.items() if not any(names < other for other in sets)]
