"""The machine and the data that a plan assumes, since the real ones may be elsewhere."""

import copy
import math
import pkgutil
from collections.abc import Sequence
from typing import cast

from dragon_exp.config.compose import Sources, compose_groups, key_of, resolve
from dragon_exp.config.layout import Layout, Machine, resolve_layout
from dragon_exp.config.parse import parse
from dragon_exp.config.schema import MAX_RANKS, Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import this_machine
from dragon_exp.launch.check_config import check_config
from dragon_exp.launch.compose_config import compose_config
from dragon_exp.launch.starting_weights import find_source

MOST_TOKENS = 2**22


def planned_config(
    overrides: Sequence[str], sources: Sources, trust_code: bool = False
) -> tuple[Config, list[str]]:
    """The config, and notes. A default batch size that the ranks cannot share is rounded up."""
    try:
        config = check_config(compose_config(overrides, sources, trust_code))
        resolve_layout(config, machine_for(config))
        return config, []
    except UsageError:
        asked = parse(resolve(compose_groups(overrides, sources)[0]))
        given, least = asked.data.batch_size, _least_batch(asked)
        if given % least == 0 or "data.batch_size" in map(key_of, overrides):
            raise
    raised = f"data.batch_size={-(-given // least) * least}"
    note = (
        f"This layout cannot share out a batch of {given} rows, so the plan is for {raised}. "
        "Give that to train."
    )
    return check_config(compose_config([*overrides, raised], sources, trust_code)), [note]


def _least_batch(config: Config) -> int:
    """The smallest batch: one micro-batch for each stage of each data-parallel rank."""
    probe, machine = copy.deepcopy(config), machine_for(config)
    probe.data.micro_batch_size = None
    devices = math.lcm(_devices(config), machine.gpus or 1)
    probe.data.batch_size = devices * config.parallel.num_nodes
    try:
        layout = resolve_layout(probe, machine)
    except UsageError:
        return 1  # so the caller raises the error about the user's own batch size
    micro = config.data.micro_batch_size
    return layout.data * layout.stages * (micro if isinstance(micro, int) else 1)


def _devices(config: Config) -> int:
    parallel = config.parallel
    return parallel.fewest_devices if parallel.devices == "auto" else parallel.devices


def machine_for(config: Config) -> Machine:
    """This machine, with as many of the devices as the config asks for."""
    here, asked = this_machine(), config.trainer.accelerator
    if (ranks := _devices(config) * config.parallel.num_nodes) > MAX_RANKS:
        raise UsageError(
            f"A plan is for at most {MAX_RANKS:,} ranks, not {ranks:,}. Lower parallel.devices or "
            "parallel.num_nodes."
        )
    if asked == "mps":
        return Machine(mps=True)
    if asked == "cuda" or (here.gpus and config.parallel.devices != "auto"):
        return Machine(max(here.gpus, _devices(config)), here.bf16 or not here.gpus)
    return here


def assumptions(config: Config, layout: Layout) -> list[str]:
    notes, here = [layout.note] if layout.note else [], this_machine()
    if config.trainer.accelerator == "auto" and not here.gpus:
        notes.append(
            f"This machine has no CUDA GPU, so the plan is for {layout.accelerator}. Add "
            "trainer.accelerator=cuda to plan for GPUs."
        )
    is_auto = config.parallel.devices == "auto" and layout.name != "single"
    if is_auto and layout.accelerator == "cuda" and layout.devices > here.gpus:
        notes.append(f"Each node is taken to have {layout.devices} GPUs. Set parallel.devices.")
    return notes


def blank_dataset(config: Config) -> Dataset:
    """Batches of the run's shapes. The data is not read, if it offers a blank form."""
    data, source = config.data, find_source(config)
    if (data.seq_len or 0) > MOST_TOKENS:
        raise UsageError(
            f"A plan is for rows of at most {MOST_TOKENS:,} tokens. Lower data.seq_len."
        )
    build = pkgutil.resolve_name(data.blank_implementation or data.implementation)
    return cast(Dataset, build(config, source))
