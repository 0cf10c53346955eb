"""Check a job that will start later, as its start will, and leave nothing behind."""

from dataclasses import dataclass

import torch

from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset
from dragon_exp.models.build import check_weights
from dragon_exp.runs.checkpoints import newest_whole
from dragon_exp.runs.console import silenced
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import Stored
from dragon_exp.workflows import preflight
from dragon_exp.workflows.configure import find_source
from dragon_exp.workflows.pin import pin


@dataclass(frozen=True)
class Rehearsal:
    shapes: dict[str, torch.Size]
    has_other_data: bool  # than the run that its folder holds


def rehearse(config: Config, machine: Machine, earlier: Rehearsal | None = None) -> Rehearsal:
    """`earlier` stands for a run.init_from that is yet to be trained. Tokens are cached."""
    folder = RunFolder.of(config.run)
    stored = folder.config() if folder.holds_run() else None
    with silenced():
        preflight.check_mode(config, folder, stored)
        config = pin(config, folder, None)
        layout = resolve_layout(config, machine)
        checkpoint = newest_whole(folder.checkpoints)
        is_needed = config.run.init_from and not (earlier or checkpoint)
        source = find_source(config) if is_needed else None
        dataset = build_dataset(config, Stored.of(checkpoint) if checkpoint else source)
        model = preflight.check_training(config, layout, dataset)
        if source:
            preflight.check_source(config, model, source, dataset)
    if earlier:
        check_weights(model, earlier.shapes, config.run.init_from)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    differs = stored is not None and folder.spec()["data"]["fingerprint"] != dataset.fingerprint
    return Rehearsal(shapes, differs)
