"""Run a model's stages, with recomputation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dragon_exp.models.contracts import Keyed, Layered, Stage, Staged


def run_stages(
    model: nn.Module, span: range, x: Tensor, inputs: Tensor, every: int, **options: Any
) -> Tensor:
    """Run x through the stages in `span`. `inputs` is the input of the model's first stage.

    If `every` is not 0, only one input in `every` layers is saved, and the rest are recomputed.
    """
    assert isinstance(model, Staged)
    stages = model.stages(**options)
    keys = model.dropout_keys(inputs) if isinstance(model, Keyed) else None
    if not every or not torch.is_grad_enabled():
        return _chain(stages[span.start : span.stop], x, keys)
    first, end = max(span.start, 1), min(span.stop, len(stages) - 1)
    x = _chain(stages[span.start : first], x, keys)
    for start in range(first, end, every):
        layers = partial(_chain, stages[start : min(start + every, end)])
        # A captured step cannot save the generator's state, and keyed dropout does not use it.
        draws = getattr(model, "draws", not isinstance(model, Keyed))
        x = checkpoint(layers, x, keys, use_reentrant=False, preserve_rng_state=draws)
    return _chain(stages[end : span.stop], x, keys)


def recompute(model: nn.Module, every: int) -> None:
    """Make `model` recompute its layers. It is still called as a module, so hooks still run."""
    if not isinstance(model, Staged):
        assert isinstance(model, Layered)
        for layer in model.layer_modules():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        return
    span = range(len(model.stages()))
    model.forward = lambda x, **options: run_stages(model, span, x, x, every, **options)
    if hasattr(model, "recompute_every"):  # for `advance`, which has no stages
        model.recompute_every = every  # type: ignore[assignment]


def _chain(stages: Sequence[Stage], x: Tensor, keys: Tensor | None) -> Tensor:
    for stage in stages:
        x = stage.run(x, keys)
    return x
