"""What a plan assumes in place of the cluster and the data, which may not be here."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from dragon_exp.config.compose import Sources, compose_groups, key_of, resolve
from dragon_exp.config.parse import parse
from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset
from dragon_exp.data.config import TextConfig
from dragon_exp.data.contracts import Dataset
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import this_machine
from dragon_exp.launch.compose_config import checked, configure, find_source
from dragon_exp.config.layout import Layout, Machine, fewest_ranks, resolve_layout
from dragon_exp.runs.console import silenced
from dragon_exp.tasks.distill.dataset import ImageDataset
from dragon_exp.tasks.stream.config import stream_of

MOST_RANKS, MOST_TOKENS = 2**16, 2**22


def planned_config(
    overrides: Sequence[str], sources: Sources, trust_code: bool = False
) -> tuple[Config, list[str]]:
    """The config, and notes. A default batch too small for the ranks is raised, not refused."""
    try:
        config = checked(configure(overrides, sources, trust_code))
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
    return checked(configure([*overrides, raised], sources, trust_code)), [note]


def _least_batch(config: Config) -> int:
    """A micro-batch for each data rank, and for each of its stages."""
    roomy, machine = copy.deepcopy(config), machine_for(config)
    roomy.data.micro_batch_size = None
    devices = math.lcm(_devices(config), machine.gpus or 1)
    roomy.data.batch_size = devices * config.parallel.num_nodes
    try:
        layout = resolve_layout(roomy, machine)
    except UsageError:
        return 1  # the checks will say what is wrong, and of the user's own batch
    micro = config.data.micro_batch_size
    return layout.data * layout.stages * (micro if isinstance(micro, int) else 1)


def _devices(config: Config) -> int:
    parallel = config.parallel
    fewest = -(-fewest_ranks(parallel) // parallel.num_nodes)
    return fewest if parallel.devices == "auto" else parallel.devices


def machine_for(config: Config) -> Machine:
    """This machine, with as many of the devices as the config asks for."""
    here, asked = this_machine(), config.trainer.accelerator
    if (ranks := _devices(config) * config.parallel.num_nodes) > MOST_RANKS:
        raise UsageError(
            f"A plan is for at most {MOST_RANKS:,} ranks, not {ranks:,}. Lower parallel.devices or "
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
    is_open = config.parallel.devices == "auto" and layout.name != "single"
    if is_open and layout.accelerator == "cuda" and layout.devices > here.gpus:
        notes.append(f"Each node is taken to have {layout.devices} GPUs. Set parallel.devices.")
    return notes


@contextmanager
def blank_dataset(config: Config) -> Iterator[Dataset]:
    """Batches of the run's shapes. A corpus is not read, and a teacher is not run."""
    config, source = copy.deepcopy(config), find_source(config) if config.run.init_from else None
    data = config.data
    if not isinstance(data, TextConfig):
        dataset = build_dataset(config, source)
        if isinstance(dataset, ImageDataset):
            _blank_images(dataset)
        yield dataset
        return
    if data.seq_len > MOST_TOKENS:
        raise UsageError(
            f"A plan is for rows of at most {MOST_TOKENS:,} tokens. Lower data.seq_len."
        )
    if stream := stream_of(config):
        stream.stretch = stream.val_stretch = None
    with TemporaryDirectory() as folder:
        text = Path(folder, "blank.txt")
        text.write_text("a b " * 2 * (data.seq_len + 1), encoding="utf-8")  # four windows, or more
        config.data = TextConfig(
            path=str(text),
            val_path=str(text),
            cache_dir=folder,
            tokenizer=data.tokenizer,
            seq_len=data.seq_len,
            batch_size=data.batch_size,
            val_max_tokens=min(data.val_max_tokens, 2 * data.seq_len),
        )
        with silenced():
            dataset = build_dataset(config, source)
        row, held_out = dataset.batch(0, range(1)), dataset.validation_batch(range(1))
        vars(dataset).update(
            batch=lambda step, rows: _repeated(row, rows),
            validation_batch=partial(_repeated, held_out),
            validation_rows=-(-data.val_max_tokens // data.seq_len),
        )
        yield dataset


def _repeated(row: dict[str, Tensor], rows: range) -> dict[str, Tensor]:
    return {name: x.expand(len(rows), -1) for name, x in row.items()}


def _blank_images(dataset: ImageDataset) -> None:
    side, teacher = dataset.data.image_size, dataset.teacher
    tokens = (1 + (side // teacher.patch_size) ** 2, teacher.width)

    def examples(crops: Sequence[object]) -> dict[str, Tensor]:
        shapes = {"pixels": (3, side, side), "features": tokens}
        return {name: torch.empty(len(crops), *shape) for name, shape in shapes.items()}

    vars(dataset).update(examples=examples, mean=torch.empty(tokens))
