"""`data=custom`: a user's own `Dataset`, map-style torch dataset or LightningDataModule."""

from typing import Any, cast

from dragon_exp.config.custom import CustomData
from dragon_exp.config.instantiate import instantiate
from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.datamodule import DataModuleDataset, overrides, prepare_data
from dragon_exp.data.mapped import MappedDataset, is_map_style
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import seed_generators


def build_custom_dataset(config: Config, source: StoredModel | None) -> Dataset:
    data = cast(CustomData, config.data)
    made = _instantiate(config)
    if isinstance(made, Dataset):
        if data.val_fraction != CustomData().val_fraction:
            raise UsageError(f"{data._target_} has its own validation. Remove data.val_fraction.")
        if made.validation_rows < 1:
            raise UsageError(f"{data._target_} must have at least one validation row.")
        return made
    if is_map_style(made):
        return MappedDataset(made, data, config.seed)
    if overrides(made, "train_dataloader"):
        return DataModuleDataset(made, config)
    raise UsageError(
        f"{data._target_} is neither a dragon_exp.Dataset nor a map-style torch dataset, nor a "
        "LightningDataModule. Give it __len__ and __getitem__; or train_dataloader; or batch, "
        "validation_batch, validation_rows and fingerprint."
    )


def prepare_node(config: Config) -> None:
    """Call a DataModule's `prepare_data` on a node that has not checked the config."""
    if isinstance(config.data, CustomData):
        made = _instantiate(config)
        if overrides(made, "train_dataloader") and getattr(made, "prepare_data_per_node", True):
            prepare_data(made, config)


def _instantiate(config: Config) -> Any:
    data = cast(CustomData, config.data)
    seed_generators(config.seed)
    offered = {"seed": config.seed, "batch_size": data.batch_size, "workers": data.workers}
    return instantiate(data, "data", **offered)
