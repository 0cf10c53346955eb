"""Fit stored weights to a new run, whose chat template may have added tokens."""

import pkgutil
from collections.abc import Mapping

import torch

from dragon_exp.checkpoint.tensors import read_weights
from dragon_exp.config.schema import Config
from dragon_exp.models.base import grown
from dragon_exp.models.build import Weights, meta_model
from dragon_exp.runs.stored import StoredModel

Shapes = Mapping[str, torch.Size]


def added_tokens(dataset: object) -> int:
    """How many tokens data.chat_template has just added to the dataset's tokenizer."""
    return getattr(getattr(dataset, "tokenizer", None), "added", 0)


def starting_weights(
    source: StoredModel, config: Config, dataset: object, resuming: bool = False
) -> Weights:
    """The weights of `source`. An added token gets the mean of the old tokens' weights.

    So its logit is the mean logit, and the model's predictions hardly change.
    """
    model = config.model
    stored, old = read_weights(source, model, resuming), source.vocab_size or 0
    if model.conversion and model.name == source.config.model.name:
        stored = pkgutil.resolve_name(model.conversion)(stored, source, model, config.seed)
    new = old + added_tokens(dataset)
    if new == old or new != getattr(dataset, "vocab_size", None):
        return stored
    wanted = {name: x.shape for name, x in meta_model(model, new).state_dict().items()}
    shapes = resized(stored.shapes, wanted, old, new)
    return Weights(stored.source, shapes, lambda name: grown(stored.read(name), shapes[name]))


def resized(shapes: Shapes, wanted: Shapes, old: int, new: int) -> Shapes:
    """`shapes`, with the `wanted` shape wherever the two differ only in the vocabulary's size."""

    def fits(there: torch.Size, here: torch.Size) -> bool:
        sizes = zip(there, here, strict=False)
        return len(there) == len(here) and all(a == b or (a, b) == (old, new) for a, b in sizes)

    return {
        name: wanted[name] if name in wanted and fits(shape, wanted[name]) else shape
        for name, shape in shapes.items()
    }
