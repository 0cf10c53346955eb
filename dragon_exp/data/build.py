"""The dataset that a config names."""

from typing import Any

from torch.utils.data import IterableDataset

from dragon_exp.config.instantiate import instantiate
from dragon_exp.config.schema import Config
from dragon_exp.data.config import CustomData, TextConfig
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.mapped import MappedDataset
from dragon_exp.data.reading.tokenizers import tokenizer_for
from dragon_exp.data.text import TextDataset
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import Stored
from dragon_exp.seeds import seed_generators
from dragon_exp.tasks.distill.config import DistillConfig, ImagesConfig
from dragon_exp.tasks.distill.dataset import ImageDataset, summarize_images
from dragon_exp.tasks.gdpo.config import ExamplesConfig
from dragon_exp.tasks.gdpo.dataset import prompted_dataset
from dragon_exp.tasks.gdpo.examples import ExampleDataset
from dragon_exp.tasks.stream.config import stream_of


def build_dataset(config: Config, source: Stored | None = None) -> Dataset:
    """`source` holds the weights in use."""
    data = config.data
    if isinstance(data, TextConfig):
        tokenizer = tokenizer_for(data.tokenizer, source)
        return TextDataset(data, config.seed, tokenizer, stream_of(config))
    if isinstance(data, ExamplesConfig):
        return prompted_dataset(config, source)
    if isinstance(data, ImagesConfig):
        assert isinstance(config.task, DistillConfig)
        return ImageDataset(data, config.task, config.seed)
    assert isinstance(data, CustomData)
    seed_generators(config.seed)
    made = instantiate(data, "data", seed=config.seed, batch_size=data.batch_size)
    if isinstance(made, Dataset):
        if data.val_fraction != CustomData().val_fraction:
            raise UsageError(f"{data._target_} has its own validation. Remove data.val_fraction.")
        if made.validation_rows < 1:
            raise UsageError(f"{data._target_} must have at least one validation row.")
        return made
    is_stream = isinstance(made, IterableDataset)  # which inherits a __getitem__ that raises
    if not is_stream and hasattr(made, "__len__") and hasattr(made, "__getitem__"):
        return MappedDataset(made, data, config.seed)
    raise UsageError(
        f"{data._target_} is neither a dragon_exp.Dataset nor a map-style torch dataset. Give it "
        "__len__ and __getitem__, or batch, validation_batch, validation_rows and fingerprint."
    )


def describe_data(dataset: Dataset) -> dict[str, Any]:
    about: dict[str, Any] = {"fingerprint": dataset.fingerprint}
    if isinstance(dataset, TextDataset):
        about |= {
            "vocab_size": dataset.vocab_size,
            "train_tokens": len(dataset.train),
            "val_tokens": len(dataset.held_out),
            "windows_per_epoch": dataset.windows,
        }
        if dataset.stretch > 1 or dataset.val_stretch > 1:
            about |= {"stretch": dataset.stretch, "val_stretch": dataset.val_stretch}
    if isinstance(dataset, ExampleDataset | ImageDataset):
        about |= dataset.describe()
    return about


def summarize_data(about: dict[str, Any]) -> str | None:
    """What `describe_data` gave, in a line. None for a user's own data."""
    if "train_tokens" in about:
        return "{train_tokens:,} tokens to train on, {val_tokens:,} to validate on".format(**about)
    if "train_prompts" in about:
        trained = "Generated" if about["train_prompts"] is None else f"{about['train_prompts']:,}"
        return f"{trained} prompts to train on, {about['val_prompts']:,} to validate on"
    return summarize_images(about) if "train_crops" in about else None
