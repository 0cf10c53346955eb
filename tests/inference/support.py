"""Exports of small models with random weights, made without training."""

import torch

from dragon_exp.config.parse import parse
from dragon_exp.data.reading.tokenizers import ByteTokenizer
from dragon_exp.inference.trained import Trained
from dragon_exp.models.build import build_model


def untrained(seed=0, data=None, **keys):
    sizes = {"name": "dragon", "n_layer": 2, "n_embd": 16, "n_head": 2}
    sizes |= {} if "name" in keys else {"n_neurons": 32}
    config = parse({"model": sizes | keys, "data": {"name": "text", "seq_len": 32, **(data or {})}})
    model, generator = build_model(config.model, 256, seed), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():  # so that no gate is shut and no two decays are alike
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return Trained(model.eval(), ByteTokenizer(), config, 0, "fp32", 256)


def stored(path, seed=0, **keys):
    untrained(seed, **keys).save(path)
    return path
