"""Find the largest micro-batch that fits in memory, and explain out-of-memory errors."""

import dataclasses
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor, nn

from dragon_exp.config.layout import Layout
from dragon_exp.config.memory import (
    is_autotuned,
    memory_advice,
    micro_batch_sizes,
    weights_advice,
    weights_mb,
)
from dragon_exp.config.schema import Config
from dragon_exp.errors import RunError
from dragon_exp.hardware.devices import to_device
from dragon_exp.hardware.memory import (
    MIB,
    MemoryMeter,
    is_out_of_memory,
    limited,
    memory_usage,
    release_memory,
)
from dragon_exp.models.base import evaluating
from dragon_exp.optim.build import apply_settings
from dragon_exp.optim.optimizers import BuiltinOptimizer
from dragon_exp.parallel.base import Strategy, build_strategy
from dragon_exp.parallel.ranks import Ranks
from dragon_exp.runs.console import log
from dragon_exp.runs.files import write_json
from dragon_exp.runs.job import Job
from dragon_exp.step.batches import Batches, passes_of
from dragon_exp.step.capture import StepProgram
from dragon_exp.step.contracts import Committing, Preparing
from dragon_exp.step.gradients import MicroBatch, StepResult
from dragon_exp.step.stepper import Stepper

T = TypeVar("T")
# Gives a new strategy its model and task, and returns its batches.
Attach = Callable[[Strategy], Batches]

FREE_SHARE = 0.9  # of a device's free memory, which a run without a budget may take
HEADROOM = 0.95  # of a GPU's budget, since a run may fragment memory more than its probe did


class Probe(NamedTuple):
    """One size's memory on the fullest rank. It is None if the size ran out or was not tried."""

    micro_batch_size: int
    fits: bool
    peak_mb: float | None = None
    reserved_mb: float | None = None


def largest_fitting(sizes: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Double from the smallest of the ascending `sizes` until one does not fit, then bisect."""
    good, bad = -1, len(sizes)  # the last index known to fit, and the first known not to
    while bad - good > 1:
        if good < 0:
            index = 0
        elif bad == len(sizes):
            index = max(good + 1, bisect_right(sizes, 2 * sizes[good]) - 1)
        else:
            index = (good + bad) // 2
        good, bad = (index, bad) if fits(sizes[index]) else (good, index)
    return sizes[good] if good >= 0 else None


@contextmanager
def within_memory(job: Job, ranks: Ranks, attach: Attach, captures: bool) -> Iterator[Layout]:
    """Yield the layout with a micro-batch that fits, and enforce memory.budget_mb meanwhile."""
    config, layout = job.config, job.layout
    budget = config.memory.budget_mb
    weights = weights_mb(config, layout, job.folder.spec()["model"]["parameters"])
    most, free = _capacity(layout, ranks.device)
    if budget is not None and weights > budget:
        raise _too_large(job, weights, f"memory.budget_mb={budget:.10g}")
    if weights > most:
        raise _too_large(job, weights, f"the {most:,.0f} MiB that a rank can have")
    try:
        if is_autotuned(config) or budget is not None:
            layout = _probe_layout(job, ranks, attach, captures)
        with limited(ranks.device, budget):
            yield layout
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RunError) or not is_out_of_memory(error):
            raise
        log.debug(str(error))
        if weights > free:
            raise _too_large(job, weights, f"the {free:,.0f} MiB that were free") from error
        who = "The run" if ranks.world == 1 else f"Rank {ranks.rank}"
        raise RunError(f"{who} ran out of memory. {memory_advice(config, layout)}") from error


@contextmanager
def allocating_weights(strategy: Strategy) -> Iterator[None]:
    """Blame the model's size, not the batch's, if this block runs out of memory."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        log.debug(str(error))
        tips = weights_advice(strategy.config, strategy.layout)
        raise RunError(f"The model does not fit in memory, even without a batch. {tips}") from error


def _capacity(layout: Layout, device: torch.device) -> tuple[float, float]:
    """A rank's memory in MiB: the most on an idle machine, and what is free now."""
    usage = memory_usage(device)
    if device.type != "cpu":  # its allocator says so when it runs out
        return math.inf, usage.free_mb + usage.reserved_mb
    # The system overcommits, then kills the process. Only Linux has a fixed amount of swap.
    most = usage.total_mb + psutil.swap_memory().total / MIB if psutil.LINUX else math.inf
    return most / layout.devices, usage.free_mb / layout.devices


def _too_large(job: Job, weights: float, limit: str) -> RunError:
    return RunError(
        f"The model does not fit in {limit}: its weights, gradients and optimizer state take at "
        f"least {weights:,.1f} MiB. {weights_advice(job.config, job.layout)}"
    )


def _probe_layout(job: Job, ranks: Ranks, attach: Attach, captures: bool) -> Layout:
    config, sizes = job.config, micro_batch_sizes(job.config, job.layout)
    smallest = dataclasses.replace(job.layout, micro_batch_size=sizes[0])
    prober = _Prober(config, smallest, ranks, captures)
    size = prober.search(sizes, attach)
    release_memory(ranks.device)
    if ranks.rank == 0:
        spec = job.folder.spec()
        spec["layout"]["micro_batch_size"] = size
        probes = [probe._asdict() for probe in prober.probes]
        spec["autotune"] = {"limit_mb": prober.limit, "micro_batch_size": size, "probes": probes}
        write_json(job.folder.spec_file, spec)
    limit = f"the {prober.usable_mb:,.0f} MiB that are free"
    if prober.is_budgeted:
        limit = f"memory.budget_mb={config.memory.budget_mb:.10g}"
    taken = next(p.reserved_mb for p in prober.probes if p.micro_batch_size == (size or sizes[0]))
    if size is None:
        figure = f": it takes {taken:,.1f} MiB" if taken else ""
        raise RunError(
            f"A step with micro-batches of {sizes[0]} does not fit in {limit}{figure}. "
            f"{memory_advice(config, smallest)}"
        )
    log.info(f"Memory micro-batches of {size} take {taken:,.1f} MiB of {limit}")
    return dataclasses.replace(job.layout, micro_batch_size=size)


class _LocalReplica(Strategy):
    """A DDP rank without communication, so that no other rank hangs if it runs out of memory."""

    def wrap(self, model: nn.Module) -> dict[str, nn.Parameter]:
        parameters, options = super().wrap(model), self.config.parallel
        if not getattr(options, "gradient_as_bucket_view", True):
            self._buckets = [torch.empty_like(p) for p in parameters.values() if p.requires_grad]
        return parameters

    def sum_over_world(self, values: Tensor) -> Tensor:
        return values

    def gather_rows(self, value: T) -> list[T]:
        return [value] * self.layout.data


class _Prober:
    """Takes real steps on a model, task and optimizer of its own, so the run's are untouched."""

    def __init__(self, config: Config, layout: Layout, ranks: Ranks, captures: bool) -> None:
        self.config, self.layout, self.ranks, self.captures = config, layout, ranks, captures
        self.meter, self.probes = MemoryMeter(ranks.device), list[Probe]()
        self.is_local = not config.parallel.shards_weights  # no pass waits for another rank
        self.usable_mb = min(ranks.all_gather(_usable_mb(layout, ranks.device)))
        budget = self.config.memory.budget_mb or math.inf
        budget *= 1 if ranks.device.type == "cpu" else HEADROOM
        self.is_budgeted = budget <= self.usable_mb or not is_autotuned(self.config)
        self.limit = budget if self.is_budgeted else self.usable_mb
        self._held = 0.0

    def search(self, sizes: Sequence[int], attach: Attach) -> int | None:
        kind: Any = _LocalReplica if self.is_local else build_strategy
        strategy = kind(self.config, self.layout, self.ranks)
        with self.meter.measuring():
            batches = attach(strategy)

        def fits(size: int) -> bool:
            self.probes.append(self._probe(strategy, batches, size))
            return self.probes[-1].fits

        size = largest_fitting(sizes, fits)
        strategy.close()
        return size

    def _probe(self, strategy: Strategy, batches: Batches, size: int) -> Probe:
        if self._might_crash(size):
            return Probe(size, False)
        if strategy.objective.compiles:
            torch.compiler.reset()  # or a second shape would be compiled as a dynamic one
        if self.ranks.device.type == "cuda" and isinstance(strategy.optimizer, BuiltinOptimizer):
            strategy.optimizer.state.clear()  # so that it is allocated where the run's will be
        failed, meter = False, self.meter
        with limited(self.ranks.device, self.limit if self.is_local else None), meter.measuring():
            try:
                self._take_steps(strategy, dataclasses.replace(batches, micro_batch_size=size))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not self.is_local:  # the others are inside a collective
                    raise self._out_of_memory() from error
                failed = True
                strategy.discard()
        if self._all_max(failed):
            return Probe(size, False)
        peak, reserved = self._all_max(meter.peak), self._all_max(meter.reserved)
        self._held = min(self.ranks.all_gather(meter.held))
        return Probe(size, reserved <= self.limit, peak, reserved)

    def _out_of_memory(self) -> RunError:
        fitting = [probe.micro_batch_size for probe in self.probes if probe.fits]
        tip = f"Try data.micro_batch_size={fitting[-1]}." if fitting else None
        tip = tip or memory_advice(self.config, self.layout)
        return RunError(f"Rank {self.ranks.rank} ran out of memory. {tip}")

    def _might_crash(self, size: int) -> bool:
        """Whether this size may run out of memory in a way that cannot be caught."""
        fitting = [probe for probe in self.probes if probe.fits]
        if not fitting or (self.is_local and self.ranks.device.type == "cuda"):
            return False
        # What a pass adds to the held tensors grows at most in proportion to its rows.
        rows, _, peak, _ = fitting[-1]
        return self._held + ((peak or 0) - self._held) * size / rows > self.usable_mb

    def _take_steps(self, strategy: Strategy, batches: Batches) -> None:
        """Take two steps: the first creates the optimizer's state, and the second is captured.

        Then run a validation pass, which cannot reuse the memory that a captured step keeps.
        """
        task, device, program = strategy.objective.task, self.ranks.device, None
        stepper = Stepper(self.config, strategy.objective)
        # Two micro-batches reach the peak, unless the task or a pipeline keeps tensors from each.
        needs_all_passes = isinstance(task, Preparing | Committing) or self.layout.stages > 1

        def take_step(passes: Sequence[MicroBatch]) -> StepResult:
            return stepper.take(strategy, 0, passes if needs_all_passes else passes[:2])

        for step in range(2):
            apply_settings(strategy.optimizer, self.config, step)
            passes = passes_of(task, step, to_device(batches.training(step), device), strategy)
            if self.captures and program is None:
                model = strategy.objective.model
                program = StepProgram(model, strategy.optimizer, take_step, passes)
            program.take_step(passes) if program else take_step(passes)
        with torch.no_grad(), evaluating(strategy.objective):
            for item in islice(batches.validation(), 1):
                strategy.evaluate(to_device(item.batch, device))
        strategy.release()

    def _all_max(self, value: float) -> float:
        return max(self.ranks.all_gather(value))


def _usable_mb(layout: Layout, device: torch.device) -> float:
    """This rank's share of what is free on its device, in MiB."""
    if device.type == "cpu":
        return FREE_SHARE * memory_usage(device).free_mb / layout.devices
    usage, sharers = release_memory(device), layout.devices
    # Ranks can share a GPU only on gloo.
    sharers = -(-sharers // torch.accelerator.device_count()) if layout.backend == "gloo" else 1
    return usage.reserved_mb + FREE_SHARE * usage.free_mb / sharers
