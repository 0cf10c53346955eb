"""Build a config's dataset, and nothing else."""

from typing import Any

from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset, describe_data, summarize_data
from dragon_exp.data.text import TextDataset
from dragon_exp.hardware.devices import this_machine
from dragon_exp.launch.compose_config import find_source
from dragon_exp.tasks.distill.dataset import ImageDataset


def prepare(config: Config) -> dict[str, Any]:
    dataset = build_dataset(config, find_source(config) if config.run.init_from else None)
    report = describe_data(dataset)
    if isinstance(dataset, TextDataset):
        report["cached"] = all(corpus.was_cached for corpus in dataset.corpora)
        report["cache"] = str(dataset.corpora[0].folder)
    elif summary := summarize_data(report):
        report["summary"] = summary
    if isinstance(dataset, ImageDataset) and dataset.cache:
        wanted = config.trainer.accelerator
        dataset.teacher.to(this_machine().accelerator if wanted == "auto" else wanted)
        report["cached"] = dataset.fill_cache()
    return report
