"""A rank's memory, and the cheapest overrides that bring it within `memory.budget_mb`."""

import copy
from bisect import bisect_left
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from dragon_exp.config.layout import Layout, Machine, offloaded, resolve_layout
from dragon_exp.config.memory import micro_batch_sizes
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.launch.check_config import check_config
from dragon_exp.launch.check_run import check_training
from dragon_exp.step.capture import uses_program
from dragon_exp.tracing.fake_tensors import UntraceableError, fake_mode
from dragon_exp.tracing.memory_tracker import CUBLAS_WORKSPACE, KINDS
from dragon_exp.tracing.tracer import Tracer, Usage
from dragon_exp.training.autotune import HEADROOM
from dragon_exp.training.callbacks.custom import custom_callbacks

Changes = dict[str, Any]  # values by their keys


class Footprint(NamedTuple):
    layout: Layout
    usages: list[Usage]
    captured: bool

    @property
    def peak(self) -> int:
        return max(int(usage.peaks.sum(1).max()) for usage in self.usages)

    @property
    def needed(self) -> int:
        """The least budget that a run's probe would accept."""
        share = HEADROOM if self.layout.accelerator == "cuda" else 1
        return round(max(map(self.reserved, self.usages)) / share)

    def reserved(self, usage: Usage) -> int:
        """The bytes in tensors, plus on CUDA the allocator's gaps between them."""
        cached = usage.reserved[int(self.captured)] if self.layout.accelerator == "cuda" else 0
        return int(max(cached, usage.peaks.sum(1).max()))


def checked_model(config: Config, layout: Layout, tracer: Tracer) -> nn.Module:
    """Run a launch's checks, on fake tensors if possible, and return the model."""
    with suppress(UntraceableError), fake_mode(layout.accelerator):
        return check_training(config, layout, tracer.dataset)
    return check_training(config, layout, tracer.dataset)


def _footprint(config: Config, layout: Layout, usages: list[Usage]) -> Footprint:
    """The traced usages plus cuBLAS's workspace, which a trace cannot see."""
    if layout.accelerator != "cuda":
        return Footprint(layout, usages, False)
    captured, usages = uses_program(config, layout, custom_callbacks(config)), copy.deepcopy(usages)
    # One each for the forward and backward threads, and one for validation if steps are captured.
    library = (2 + captured) * CUBLAS_WORKSPACE
    for usage in usages:
        for amounts in (usage.peaks[1:], usage.most):
            amounts[..., KINDS.index("workspace")] += library
    return Footprint(layout, usages, captured)


class Budget:
    """Traces the config, and variants of it that have the same result."""

    def __init__(self, config: Config, machine: Machine, tracer: Tracer) -> None:
        self.config, self.machine, self.tracer = config, machine, tracer
        self.layout = resolve_layout(config, machine)
        self._traced: dict[str, list[Usage]] = {}

    def as_given(self) -> Footprint:
        """The config's own footprint, at the micro-batch size that its probes would choose."""
        sizes = micro_batch_sizes(self.config, self.layout)
        if self.config.memory.budget_mb is None:
            return self._measure({}, sizes[-1])
        return self._largest_fitting({}, sizes)

    def fits(self, found: Footprint) -> bool:
        assert self.config.memory.budget_mb is not None
        return found.needed <= self.config.memory.budget_mb * 2**20

    def cheapest(self) -> tuple[list[str], Footprint]:
        """The overrides that make the run fit or, if none do, all those that save memory.

        A smaller micro-batch comes first, since it adds no arithmetic. The other options follow.
        """
        share, changes = self.config.data.batch_size // self.layout.data, Changes()
        most = self.layout.micro_batch_size
        sizes = [n for n in range(1, most + 1) if share % n == 0 and self._allows({}, n)]
        for option in self._memory_options():
            if self.fits(self._measure(changes, sizes[0])):
                break
            if self._allows(changes | option, sizes[0]):
                before, after = (self._measure(changes | x, sizes[0]) for x in ({}, option))
                changes |= option if after.needed < before.needed else {}
        for key in list(changes)[:-1]:  # a later option may have made it needless
            without = {other: value for other, value in changes.items() if other != key}
            if key != "model.executor" and self.fits(self._measure(without, sizes[0])):
                changes = without
        found = self._largest_fitting(changes, sizes)
        if found.layout.micro_batch_size < most:
            changes["data.micro_batch_size"] = found.layout.micro_batch_size
        return [f"{key}={str(value).lower()}" for key, value in changes.items()], found

    def _memory_options(self) -> list[Changes]:
        config, options = self.config, list[Changes]()
        if config.model.executor not in (None, "auto") and self.layout.accelerator != "mps":
            options.append({"model.executor": "auto"})
        if self.as_given().captured:
            options.append({"trainer.capture": False})
        if config.memory.recompute_every != 1:
            is_lean = config.model.neuron_shape() and not config.memory.recompute_every
            options.append({"memory.lean": True} if is_lean else {"memory.recompute_every": 1})
        if not offloaded(config):
            options += [{"memory.offload": part} for part in config.parallel.offloadable]
        return [*options, {"memory.offload": "all"}]

    def _largest_fitting(self, changes: Changes, sizes: list[int]) -> Footprint:
        """The footprint at the largest micro-batch size that fits, or else at the smallest."""
        fitting = bisect_left(sizes, True, key=lambda n: not self.fits(self._measure(changes, n)))
        return self._measure(changes, sizes[max(0, fitting - 1)])

    def _changed(self, changes: Changes, size: int) -> tuple[Config, Layout]:
        config = copy.deepcopy(self.config)
        for key, value in (changes | {"data.micro_batch_size": size}).items():
            node, name = key.split(".")
            setattr(getattr(config, node), name, value)
        return config, resolve_layout(config, self.machine)

    def _allows(self, changes: Changes, size: int) -> bool:
        try:
            config, layout = self._changed(changes, size)
            if changes:
                check_config(config)
                checked_model(config, layout, self.tracer)
                uses_program(config, layout, custom_callbacks(config))
        except UsageError:
            return False
        return True

    def _measure(self, changes: Changes, size: int) -> Footprint:
        config, layout = self._changed(changes, size)
        key = repr((config.model, config.memory, size))
        if key not in self._traced:
            self._traced[key] = self.tracer.usages(config, layout)
        return _footprint(config, layout, self._traced[key])
