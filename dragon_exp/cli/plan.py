"""`plan [overrides]`"""

import argparse
import string
from collections.abc import Iterator
from typing import Any

from dragon_exp.cli.options import Parser, add_config, command_parser, sources_of
from dragon_exp.cli.output import sources_table
from dragon_exp.compare.text_table import one_line, rows_as_text

Report = dict[str, Any]
TIMELINE_WIDTH = 88
SHOWN_RANKS = 8


def parser() -> Parser:
    parser = command_parser("plan")
    add_config(parser)
    return parser


def run(options: argparse.Namespace) -> Report:
    from dragon_exp.plan.assumptions import planned_config
    from dragon_exp.plan.report import plan

    return plan(*planned_config(options.overrides, sources_of(options), options.trust_code))


def show(report: Report) -> None:
    parts = (_model, _layout, _pipeline, _sources, _schedule, _memory, _budget, _notes)
    print("\n\n".join(filter(None, ("\n".join(part(report)) for part in parts))))


def _size(count: float) -> str:
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{count / 1024**power:,.{2 * bool(power)}f} {unit}" if count else "-"


def _model(report: Report) -> Iterator[str]:
    executor = f", {report['executor']} executor" if report["executor"] else ""
    yield f"Model: {report['model']}, {report['parameters']:,} parameters{executor}"
    rows = [
        {
            "group": f"groups.{group['name']}" if group["configured"] else group["name"],
            "tensors": len(group["members"]),
            "parameters": f"{group['parameters']:,}",
            "share": f"{group['parameters'] / report['parameters']:.1%}",
        }
        for group in report["groups"]
    ]
    yield rows_as_text(rows, left=["group"])
    if step := report["flops_per_step"]:
        token = f"{report['flops_per_token']:.3g} a token, " if report["flops_per_token"] else ""
        yield f"FLOPs: {token}{step:.3g} a step, {step * report['batch']['steps']:.3g} in all"
    if (state := report["state_layout"]) and state["layers"]:
        shapes = [[f"{k} {size:,}" for k, size in x["state"].items()][1:] for x in state["layers"]]
        kinds = " or ".join(dict.fromkeys(" × ".join(shape) for shape in shapes))
        yield f"State: {len(shapes)} layers of {kinds}; {_size(state['bytes_per_row'])} a row"
    if (lowbit := report["lowbit"]) and lowbit["packed_bytes"] < lowbit["master_bytes"]:
        yield f"Packed: {_size(lowbit['packed_bytes'])}, from {_size(lowbit['master_bytes'])}"


def _layout(report: Report) -> Iterator[str]:
    layout, batch = report["layout"], report["batch"]
    world, captured = layout["world_size"], ", captured" * layout["captured"]
    yield (
        f"Layout: {layout['name']}, {world:,} rank{'s' * (world > 1)} on {layout['accelerator']}, "
        f"{layout['precision']}{captured}"
    )
    tokens = f" of {batch['seq_len']:,} tokens" if batch["seq_len"] else ""
    yield (
        f"A step: {batch['batch_size']:,} rows{tokens}; a rank takes {batch['micro_batches']:,} × "
        f"{batch['micro_batch_size']:,}"
    )
    if world == 1:
        return
    shards = f"; weights in {layout['shard']:,} shards" if layout["shard"] > 1 else ""
    yield (
        f"Ranks: {layout['num_nodes']:,} × {layout['devices']:,} a node = {layout['data']:,} data "
        f"× {layout['tensor']} tensor × {layout['stages']} stages{shards}"
    )
    ranks = layout["ranks"]
    if world > SHOWN_RANKS:
        ranks = [*ranks[: SHOWN_RANKS - 2], dict.fromkeys(ranks[0], "..."), ranks[-1]]
    yield rows_as_text(ranks)
    for stage, sent in enumerate(report["sent_bytes"] or []):
        who = f"Stage {stage}" if report["pipeline"] else "A rank"
        parts = ", ".join(f"{name} {_size(size)}" for name, size in sent.items() if size)
        yield f"{who} sends {_size(sum(sent.values()))} a step: {parts}"


def _pipeline(report: Report) -> Iterator[str]:
    if not (pipeline := report["pipeline"]):
        return
    stages = pipeline["stages"]
    yield f"Pipeline: a bubble of {pipeline['bubble']:.1%}"
    rows = [
        {
            "stage": stage["stage"],
            "layers": ", ".join(f"{x[0]}-{x[-1]}" if x[1:] else str(x[0]) for x in stage["layers"]),
            "parameters": f"{stage['parameters']:,}",
        }
        for stage in stages
    ]
    yield rows_as_text(rows, left=["layers"])
    yield "Timeline: micro-batches go forward as 0, 1, ... and backward as a, b, ...; a dot waits"
    end = max(stage["timeline"][-1]["end"] for stage in stages)
    width = min(end, TIMELINE_WIDTH)
    for stage in stages:
        cells = ["."] * width
        for slot in stage["timeline"]:
            marks = string.ascii_lowercase if slot["backward"] else string.digits
            for cell in range(slot["start"] * width // end, slot["end"] * width // end):
                cells[cell] = marks[slot["micro_batch"] % 10]
        yield f"{stage['stage']:>5}  {''.join(cells)}"


def _sources(report: Report) -> Iterator[str]:
    if report["sources"]:
        yield f"Sources, over {report['batch']['steps']:,} steps"
        yield sources_table(report["sources"])


def _schedule(report: Report) -> Iterator[str]:
    yield "Schedule: the update after each step"
    freezes = any(row["frozen"] for row in report["schedule"])
    rows = [
        {
            "step": f"{row['step']:,}",
            "lr": f"{row['lr']:.3g}",
            **{f"lr/{name}": f"{lr:.3g}" for name, lr in row["group_lr"].items()},
            "weight decay": f"{row['weight_decay']:.3g}",
            "trainable": f"{row['trainable_parameters']:,}",
            **({"frozen": ", ".join(row["frozen"]) or "-"} if freezes else {}),
        }
        for row in report["schedule"]
    ]
    yield rows_as_text(rows, left=["frozen"])


def _memory(report: Report) -> Iterator[str]:
    for memory in report["memory"]:
        who = f"stage {memory['stage']}" if report["pipeline"] else "a rank"
        peak = _size(memory["peak_bytes"])
        if report["traced"]:
            yield f"Memory on {who}: {peak} at the peak ({memory['peak_phase']})"
        else:
            yield f"Memory on {who}: at least {peak}"
        rows = [
            {"for": kind, "at the peak": _size(size), "at most": _size(memory["most"][kind])}
            for kind, size in memory["at_peak"].items()
        ]
        yield rows_as_text(rows, left=["for"])
        if memory["reserved_bytes"] > memory["peak_bytes"]:
            yield f"Reserved by CUDA's allocator: about {_size(memory['reserved_bytes'])}"
        if memory["host_bytes"]:
            yield f"Offloaded to the host: {_size(memory['host_bytes'])}"


def _budget(report: Report) -> Iterator[str]:
    if not (budget := report["budget"]):
        return
    overrides, then = " ".join(budget["overrides"]), budget["with_overrides"]
    verdict = "fits" if budget["fits"] else "does not fit"
    needed = f"{budget['needed_bytes'] / 2**20:,.1f} MiB"
    yield f"Budget: it needs {needed}, and {verdict} in memory.budget_mb={budget['budget_mb']:g}"
    needed = f"{then['needed_bytes'] / 2**20:,.1f} MiB"
    if budget["fits"]:
        yield from [f"The run's probes should choose {overrides}"] if overrides else []
    elif then["fits"]:
        yield f"The cheapest overrides that fit, in {needed}: {overrides}"
    else:
        least = f" Even {overrides} needs {needed}." if overrides else ""
        yield f"No override fits.{least} Use more ranks, shorter rows or a smaller model."


def _notes(report: Report) -> Iterator[str]:
    return (f"Note: {one_line(note)}" for note in report["notes"])
