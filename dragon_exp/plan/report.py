"""Build a plan's report, without the config's devices or data and without allocating its model."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

from dragon_exp.config.layout import Layout, offloaded
from dragon_exp.config.memory import is_autotuned
from dragon_exp.config.schema import Config
from dragon_exp.launch.resolve_config import fill_auto_keys, resolve_layout_and_precision
from dragon_exp.launch.spec import executor_of, state_layout
from dragon_exp.models.contracts import Staged, Stateful, offers
from dragon_exp.models.dragon.lowbit.spec import describe_lowbit
from dragon_exp.optim.build import apply_settings, build_optimizer, current_bases, settings_at
from dragon_exp.optim.groups import Groups
from dragon_exp.parallel.pipeline.base import cut_stages
from dragon_exp.parallel.pipeline.timeline import bubble, timeline
from dragon_exp.plan.assumptions import assumptions, blank_dataset, machine_for
from dragon_exp.plan.budget import Budget, Footprint, checked_model
from dragon_exp.plan.sources import plan_sources
from dragon_exp.runs.folder import RunFolder
from dragon_exp.step.compiling import compiles_layers
from dragon_exp.tracing.fake_tensors import UntraceableError, fake_mode
from dragon_exp.tracing.memory_tracker import KINDS
from dragon_exp.tracing.tracer import MESSAGES, PHASES, Tracer, Usage

PLAN_FORMAT = 1
Report = dict[str, Any]


def plan(config: Config, notes: Sequence[str] = ()) -> Report:
    """The report. It refuses any config that a launch would refuse, and writes no file."""
    config, machine = fill_auto_keys(config, RunFolder.of(config.run), None), machine_for(config)
    layout = resolve_layout_and_precision(config, machine)
    notes = [*notes, *assumptions(config, layout)]
    tracer = Tracer(config, blank_dataset(config))
    model = checked_model(config, layout, tracer)
    executor, budget = _executor(config, layout, model), Budget(config, machine, tracer)
    try:
        found, is_traced = budget.as_given(), True
        verdict = _budget_report(budget, found)
    except UntraceableError as error:
        found, is_traced = _lower_bound(config, layout, tracer, model), False
        verdict = None
        notes.append(
            f"The step does not run on fake tensors ({error}). So the memory is a lower bound, "
            "without activations, and neither the bytes sent nor a budget can be checked."
        )
    layout, parameters = found.layout, sum(p.numel() for p in model.parameters())
    groups, (sources, about_sources) = Groups(config.groups, model), plan_sources(config)
    return {
        "plan_format": PLAN_FORMAT,
        "parameters": parameters,
        "peak_bytes": found.peak,
        "traced": is_traced,
        "model": config.model.name,
        "executor": executor,
        "groups": _groups(model, groups),
        **_flops(config, tracer, found, executor),
        "batch": _batch(config, layout),
        "sources": sources,
        "layout": _layout(layout, found.captured),
        "pipeline": _pipeline(config, layout, model),
        "state_layout": _state(model),
        "lowbit": describe_lowbit(config, model),
        "schedule": _schedule(config, groups),
        "memory": [_memory(config, found, stage) for stage in range(len(found.usages))],
        "sent_bytes": [_named(MESSAGES, each.sent) for each in found.usages] if is_traced else None,
        "budget": verdict,
        "notes": [*notes, *about_sources, *_caveats(config, layout, executor)],
    }


def _executor(config: Config, layout: Layout, model: nn.Module) -> str | None:
    """The executor that the run would use, with `auto` resolved."""
    with fake_mode(layout.accelerator):
        name, _ = executor_of(model, layout)
    if layout.accelerator == "mps" and config.model.executor:
        config.model.executor = name  # the fake device would choose as a CPU does
    return name


def _lower_bound(config: Config, layout: Layout, tracer: Tracer, model: nn.Module) -> Footprint:
    """The memory of an update alone or, if that cannot be traced either, of a shard of weights."""
    with suppress(UntraceableError):
        return Footprint(layout, tracer.trace(config, layout, count=0), False)
    peaks = np.zeros((len(PHASES), len(KINDS)))
    peaks[:, 0] = sum(parameter.nbytes for parameter in model.parameters()) // layout.world
    zero = np.zeros(())
    return Footprint(layout, [Usage(peaks, peaks[0], np.zeros(2), zero, zero, zero)], False)


def _budget_report(budget: Budget, found: Footprint) -> Report | None:
    """If the run fits, `overrides` is what its probes will choose. If not, it is what to add."""
    if budget.config.memory.budget_mb is None:
        return None
    fits = budget.fits(found)
    overrides, best = budget.cheapest() if not fits else ([], found)
    if fits and found.layout != budget.layout:
        overrides = [f"data.micro_batch_size={found.layout.micro_batch_size}"]
    return {
        "budget_mb": budget.config.memory.budget_mb,
        "needed_bytes": found.needed,
        "fits": fits,
        "overrides": overrides,
        "with_overrides": {
            "peak_bytes": best.peak,
            "needed_bytes": best.needed,
            "fits": budget.fits(best),
        },
    }


def _flops(config: Config, tracer: Tracer, found: Footprint, executor: str | None) -> Report:
    """FLOPs by the model's formula, or else from the traced products, recomputed ones included."""
    data, traced = config.data, 0
    if executor != "fused":  # a trace sees no products inside the fused kernels
        traced = sum(round(float(usage.flops)) for usage in found.usages)
        traced *= found.layout.data * found.layout.tensor
    if data.seq_len is None:
        return {"flops_per_token": None, "flops_per_step": traced or None}
    tokens = data.batch_size * data.seq_len
    each = config.model.flops_per_token(tracer.vocab_size or 0, data.seq_len) or traced // tokens
    return {"flops_per_token": each or None, "flops_per_step": each * tokens or None}


def _groups(model: nn.Module, groups: Groups) -> list[Report]:
    """The config's groups, and the other parameters by their top module."""
    found: dict[tuple[str, bool], dict[str, int]] = {}
    for name, parameter in model.named_parameters():
        group = groups.owners.get(name)
        key = group or name.partition(".")[0], group is not None
        found.setdefault(key, {})[name] = parameter.numel()
    return [
        {"name": name, "configured": is_group, "parameters": sum(sizes.values()), "members": sizes}
        for (name, is_group), sizes in found.items()
    ]


def _batch(config: Config, layout: Layout) -> Report:
    rows = config.data.batch_size
    return {
        "batch_size": rows,
        "seq_len": config.data.seq_len,
        "micro_batch_size": layout.micro_batch_size,
        "micro_batches": rows // layout.data // layout.micro_batch_size,
        "steps": config.trainer.max_steps,
    }


def _layout(layout: Layout, captured: bool) -> Report:
    ranks = [
        {"rank": rank, "node": rank // layout.devices}
        | _named(("data", "tensor", "stage"), layout.coordinates(rank))
        for rank in range(layout.world)
    ]
    more = {"world_size": layout.world, "data": layout.data, "captured": captured, "ranks": ranks}
    return dataclasses.asdict(layout) | more


def _pipeline(config: Config, layout: Layout, model: nn.Module) -> Report | None:
    if layout.stages == 1:
        return None
    assert isinstance(model, Staged)
    parts, sizes = model.stages(), dict(model.named_parameters(remove_duplicate=False))
    spans = cut_stages(len(parts) - 2, layout.stages * layout.virtual)
    layers = [[part - 1 for part in span if 0 < part < len(parts) - 1] for span in spans]
    rows = timeline(layout, list(map(len, layers)), _batch(config, layout)["micro_batches"])
    stages = []
    for stage, row in enumerate(rows):
        own = [parts[part] for span in spans[stage :: layout.stages] for part in span]
        held = {sizes[name] for part in own for name in part.parameters}
        stages.append(
            {
                "stage": stage,
                "layers": layers[stage :: layout.stages],
                "parameters": sum(parameter.numel() for parameter in held),
                "timeline": [{"start": a, "end": b, **action._asdict()} for a, b, action in row],
            }
        )
    return {"stages": stages, "bubble": bubble(rows)}


def _state(model: nn.Module) -> Report | None:
    if not offers(model, Stateful):
        return None
    size = sum(layer.nbytes for layer in model.initial_state(1).layers)
    return {**(state_layout(model) or {}), "bytes_per_row": size}


def _schedule(config: Config, groups: Groups) -> list[Report]:
    """The optimizer's settings at each quarter, end of a warm-up, freeze and thaw."""
    last, own = config.trainer.max_steps - 1, config.groups.values()
    steps = {last * quarter // 4 for quarter in range(5)}
    steps |= {step for group in own for step in (group.freeze_from, group.freeze_until) if step}
    steps |= {(schedule.warmup_steps or 1) - 1 for schedule in config.schedules()}
    rated = [name for name, g in config.groups.items() if g.lr_scale != 1 or g.schedule]
    optimizer = build_optimizer(config, dict(groups.model.named_parameters()), groups, [])

    def settings(name: str | None, step: int) -> tuple[float, float]:
        apply_settings(optimizer, config, step)  # it may have schedulers of its own
        return settings_at(config, name, step, current_bases(optimizer)[name])

    return [
        {
            "step": step,
            **dict(zip(("lr", "weight_decay"), settings(None, step), strict=True)),
            "group_lr": {name: settings(name, step)[0] for name in rated},
            "frozen": groups.frozen_groups(step),
            "trainable_parameters": sum(groups.sizes[name] for name in groups.trainable(step)),
        }
        for step in sorted(steps)
        if step <= last
    ]


def _memory(config: Config, found: Footprint, stage: int) -> Report:
    usage = found.usages[stage]
    totals = usage.peaks.sum(1)
    return {
        "stage": stage,
        "peak_bytes": int(totals.max()),
        "reserved_bytes": found.reserved(usage),
        "peak_phase": PHASES[totals.argmax()],
        "at_peak": _named(KINDS, usage.peaks[totals.argmax()]),
        "most": _named(KINDS, usage.most),
        "phases": _named(PHASES, totals),
        "host_bytes": int(usage.host) if offloaded(config) else None,
    }


def _named(names: Sequence[str], values: Any) -> dict[str, int]:
    return dict(zip(names, map(int, values), strict=True))


def _caveats(config: Config, layout: Layout, executor: str | None) -> list[str]:
    """Notes on what the trace leaves out."""
    is_probed = is_autotuned(config) and config.memory.budget_mb is None
    is_compiled = config.trainer.compile is True or executor == "compiled"
    is_compiled |= compiles_layers(config, layout)
    limits = {
        "The run's probes will choose the micro-batch, and this is for the largest. Set "
        "memory.budget_mb to plan for their choice.": is_probed,
        "torch.compile is not traced: this is the uncompiled step.": is_compiled,
        config.parallel.plan_note: True,
        config.task.plan_note: True,
        "This is a CPU's step, with MPS's executor.": layout.accelerator == "mps",
    }
    return [note for note, applies in limits.items() if note and applies]
