"""The dataset that a config names."""

from typing import Any, cast

from dragon_exp.config.schema import Config
from dragon_exp.data.config import TextConfig
from dragon_exp.data.contracts import Dataset, Described
from dragon_exp.data.mixture.dataset import Mixture
from dragon_exp.data.reading.choose_tokenizer import choose_tokenizer
from dragon_exp.data.text import TextDataset
from dragon_exp.runs.stored import StoredModel


def build_dataset(config: Config, source: StoredModel | None = None) -> Dataset:
    """`source` is the stored model that the run starts from. Its tokenizer is reused."""
    return cast(Dataset, config.data.load()(config, source))


def build_text(config: Config, source: StoredModel | None) -> Dataset:
    data = cast(TextConfig, config.data)
    tokenizer = choose_tokenizer(data, source)
    if data.sources:
        return Mixture(config, tokenizer)
    return TextDataset(data, config.seed, tokenizer, config.task.stretches)


def describe_data(dataset: Dataset) -> dict[str, Any]:
    """The `data` section of spec.json."""
    more = dataset.spec_entries() if isinstance(dataset, Described) else {}
    return {"fingerprint": dataset.fingerprint, **more}
