"""Run a job's launch checks ahead of time, without creating its folder."""

import copy
from dataclasses import dataclass, replace

import torch

from dragon_exp.checkpoint.vocabulary import added_tokens, resized
from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset
from dragon_exp.launch.check_run import check_launch, check_mode, has_other_data
from dragon_exp.launch.resolve_config import fill_auto_keys
from dragon_exp.launch.starting_weights import find_start
from dragon_exp.models.build import check_weights
from dragon_exp.runs.console import silenced
from dragon_exp.runs.folder import RunFolder


@dataclass(frozen=True)
class DryRun:
    shapes: dict[str, torch.Size]  # of the model's weights
    has_other_data: bool  # its folder holds a run that was trained on different data
    vocab_size: int = 0
    added_tokens: int = 0  # of those, by data.chat_template


def dry_run(config: Config, machine: Machine, earlier: DryRun | None = None) -> DryRun:
    """Check the job, and cache its tokens.

    `earlier` is the dry run of the stage that run.init_from names, which has no weights yet.
    """
    folder = RunFolder.of(config.run)
    stored, source = folder.config() if folder.holds_run() else None, config.run.init_from
    with silenced():
        check_mode(config, folder, stored)
        if earlier:
            config = replace(config, run=replace(config.run, init_from=None))
        if stored:
            config = replace(config, data=copy.copy(config.data), model=copy.copy(config.model))
            config.model.keep_as_stored(stored.model)
            config.data.keep_reading_as(stored.data)
        config = fill_auto_keys(config, folder, None)
        layout = resolve_layout(config, machine)
        checkpoint, weights = find_start(config, folder)
        dataset = build_dataset(config, weights)
        model = check_launch(config, layout, dataset, None if checkpoint else weights)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    size, added = getattr(dataset, "vocab_size", None) or 0, added_tokens(dataset)
    if earlier:
        # The real run inherits the tokens that the earlier stage's template added.
        is_same = earlier.vocab_size - earlier.added_tokens == size - added
        inherited = resized(earlier.shapes, shapes, earlier.vocab_size, size)
        check_weights(model, inherited if is_same else earlier.shapes, source)
    return DryRun(shapes, stored is not None and has_other_data(folder, dataset), size, added)
