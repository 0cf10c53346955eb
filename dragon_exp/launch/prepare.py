"""Build a config's dataset and its caches, without training."""

from typing import Any

from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset, describe_data
from dragon_exp.data.contracts import Cached, Described
from dragon_exp.hardware.devices import this_machine
from dragon_exp.launch.resolve_config import fill_auto_keys
from dragon_exp.launch.starting_weights import find_source
from dragon_exp.runs.folder import RunFolder


def prepare(config: Config) -> dict[str, Any]:
    config = fill_auto_keys(config, RunFolder.of(config.run), None)
    dataset = build_dataset(config, find_source(config))
    report, wanted = describe_data(dataset), config.trainer.accelerator
    if isinstance(dataset, Cached):
        report |= dataset.prepare_cache(this_machine().accelerator if wanted == "auto" else wanted)
    if isinstance(dataset, Described) and "cache" not in report:
        report["summary"] = dataset.summary_line()
    return report
