"""Start a run from the weights of one that had other adapters, or none."""

from dataclasses import replace

from torch import Tensor

from dragon_exp.config.schema import ModelConfig
from dragon_exp.models.build import Weights, construct, load_weights, meta_model, weight_generator
from dragon_exp.models.hf import lora
from dragon_exp.models.hf.config import HfConfig
from dragon_exp.runs.stored import StoredModel


def convert_adapters(
    stored: Weights, source: StoredModel, target: ModelConfig, seed: int
) -> Weights:
    """The source's adapters are merged into its weights, and the target's start as new."""
    before = source.config.model
    assert isinstance(before, HfConfig) and isinstance(target, HfConfig)
    if _adapters(before) == _adapters(target):
        return stored
    if before.lora.rank:
        # The source's own config could name code that this run was not told to trust.
        model = construct(replace(target, lora=before.lora), source.vocab_size)
        load_weights(model, stored)
        stored = Weights.of(stored.source, lora.merged_weights(model))
    wanted = meta_model(target, source.vocab_size).state_dict()
    names = {lora.plain_name(name): name for name in wanted}
    shapes = {names.get(name, name): shape for name, shape in stored.shapes.items()}
    shapes |= {name: x.shape for name, x in wanted.items() if lora.is_adapter(name)}

    def read(name: str) -> Tensor:
        if lora.is_adapter(name):
            return lora.initial_adapter(name, shapes[name], weight_generator(seed, name))
        return stored.read(lora.plain_name(name))

    return Weights(stored.source, shapes, read)


def _adapters(config: HfConfig) -> object:
    return config.lora.rank, config.lora.alpha or config.lora.rank, sorted(config.lora.targets)
