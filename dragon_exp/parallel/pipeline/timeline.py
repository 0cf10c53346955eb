"""A model of a pipeline's schedule. A backward pass takes twice as long as a forward one."""

from collections.abc import Sequence
from typing import NamedTuple

from dragon_exp.config.layout import Layout


class Action(NamedTuple):
    backward: bool
    span: int
    micro_batch: int


class Slot(NamedTuple):
    start: int  # in forward passes of one layer
    end: int
    action: Action


def stage_order(layout: Layout, stage: int, micro_batches: int) -> list[Action]:
    """One stage's actions: warm-up forward passes, alternating passes, then backward ones."""
    stages, virtual = layout.stages, layout.virtual
    total, later = micro_batches * virtual, stages - 1 - stage

    def action(index: int, backward: bool) -> Action:
        rounds, place = divmod(index, stages)
        group, own = divmod(rounds, virtual)
        own = virtual - 1 - own if backward else own
        return Action(backward, own * stages + stage, group * stages + place)

    warmup = {
        "gpipe": total,
        "deepspeed_pipeline": later,
        "interleaved": (virtual - 1) * stages + 2 * later,
    }[layout.name]
    return [
        action(index, backward)
        for turn in range(total + warmup)
        for index, backward in ((turn, False), (turn - warmup, True))
        if 0 <= index < total
    ]


def timeline(layout: Layout, layers: Sequence[int], micro_batches: int) -> list[list[Slot]]:
    """Each stage's slots. `layers` has each span's number of layers. Messages take no time."""
    orders = [stage_order(layout, stage, micro_batches) for stage in range(layout.stages)]
    rows: list[list[Slot]] = [[] for _ in orders]
    ends: dict[Action, int] = {}
    while any(len(row) < len(order) for row, order in zip(rows, orders, strict=True)):
        for row, order in zip(rows, orders, strict=True):
            if len(row) == len(order):
                continue
            action = order[len(row)]
            source = action._replace(span=action.span + (1 if action.backward else -1))
            ready = ends.get(source) if 0 <= source.span < len(layers) else 0
            if ready is not None:
                start = max(ready, row[-1].end if row else 0)
                ends[action] = start + layers[action.span] * (1 + action.backward)
                row.append(Slot(start, ends[action], action))
    return rows


def bubble(rows: Sequence[Sequence[Slot]]) -> float:
    """The share of the stages' time in which they wait."""
    busy = sum(slot.end - slot.start for row in rows for slot in row)
    return 1 - busy / (len(rows) * max(row[-1].end for row in rows))
