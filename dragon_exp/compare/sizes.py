"""A run's size as scaling laws count it: parameters without embeddings, and training FLOPs."""

import math
import re

from dragon_exp.runs.scan import ScannedRun

# The token and position tables and the output head, as our models and transformers name them.
_EMBEDDING = re.compile(r"(^|\.)(\w*embed\w*|wte|wpe|lm_head|head)(\.base_layer)?(\.weight)?$")


def non_embedding_parameters(run: ScannedRun) -> int | None:
    """None for a model that reads no tokens, or whose tables have other names."""
    shapes = run.spec_value("model", "shapes")
    if not run.spec_value("model", "vocab_size") or not isinstance(shapes, dict):
        return None
    others = [shape for name, shape in shapes.items() if not _EMBEDDING.search(name)]
    return sum(map(math.prod, others)) if len(others) < len(shapes) else None


def training_flops(run: ScannedRun, tokens: float | None) -> float | None:
    """By the model's formula, as in `plan`. None for a model that has none."""
    config, vocab_size = run.config, run.spec_value("model", "vocab_size")
    if not (config and config.data.seq_len and tokens and isinstance(vocab_size, int)):
        return None
    each = config.model.flops_per_token(vocab_size, config.data.seq_len)
    return each * tokens if each else None
