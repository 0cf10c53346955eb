"""A stored model's metrics on its validation set, or on other files."""

from collections.abc import Sequence
from typing import Any

import torch

from dragon_exp.config.custom import custom_nodes, require_trust
from dragon_exp.data.workers import worker_count
from dragon_exp.hardware.devices import to_device
from dragon_exp.inference.evaluation.data import open_data, rows_at_once
from dragon_exp.inference.trained import open_trained
from dragon_exp.launch.check_run import check_isolation
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import derive_seed, seed_generators
from dragon_exp.step.batches import Batches, validation_metrics
from dragon_exp.step.contracts import Evaluating
from dragon_exp.step.gradients import Sums, add_up
from dragon_exp.step.objective import Objective, adopt_model, build_task


def evaluate(
    stored: StoredModel,
    device: str = "auto",
    path: str | None = None,
    data_keys: dict[str, Any] | None = None,
    trust_code: bool = False,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Metrics on the run's validation set, or on the files at `path`."""
    for key, node in custom_nodes(stored.config):
        if key.partition(".")[0] in ("task", "data"):
            require_trust(node, stored.path, trust_code)
    trained = open_trained(stored, device, trust_code)
    dataset = open_data(stored, trained, path, data_keys, trust_code, overrides)
    config = trained.config
    target = next(trained.model.parameters()).device
    adopt_model(config, trained.model, dataset, target)
    task = build_task(config, dataset)
    check_isolation(config, trained.model)
    objective = Objective(trained.model, task, target, trained.precision, False)
    sizes = config.data.batch_size, rows_at_once(config)
    batches = Batches(dataset, config.seed, *sizes, workers=worker_count(config.data, dataset))
    parts, items, logged = [], batches.validation(), dict[str, float]()
    if isinstance(task, Evaluating):
        items = task.evaluate(trained.model, items, logged)
    with torch.no_grad():
        for item in items:
            seed_generators(derive_seed("validation", item.first_row))
            parts.append(item.by_part(Sums(*objective(to_device(item.batch.data, target)))))
    loss, size, sums = add_up(parts, target)
    totals = {name: float(total) for name, total in sums.items()}
    means = validation_metrics(float(loss), float(size), totals, dataset) | logged
    return {"path": str(stored.path), "step": stored.step, "targets": int(size), **means}
