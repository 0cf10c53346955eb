"""Compiles a Dragon's kernels all at once, by a dry run of a copy with one layer."""

from typing import Any

import torch

from dragon_exp.kernels.triton.ahead import only_compiling
from dragon_exp.kernels.triton.tiles import SMALL_ELEMENTS

MOST_ELEMENTS = 2**26  # in the copy's matrix, and in a row's neurons. More take too much memory


def compile_kernels(model: Any, rows: int, length: int, device: torch.device) -> None:
    """For training and validation on rows × length tokens, and for a sample."""
    options = model.options
    if options.n_neurons * max(length, options.n_embd) > MOST_ELEMENTS:
        return
    rows = min(rows, SMALL_ELEMENTS // (length * options.n_neurons) + 1)  # more take the same tiles
    keys = ("n_embd", "n_head", "n_neurons", "dropout", "mixer", "shifted_heads", "decay")
    with torch.device("meta"):
        copy = type(model)(8, 1, **{key: getattr(options, key) for key in keys}, executor="fused")
    copy.to_empty(device=device)
    tokens = torch.zeros(rows, length, dtype=torch.long, device=device)
    copy.row_keys = tokens[:, 0].int()
    with only_compiling(device):
        copy(tokens).sum().backward()
        with torch.no_grad():
            copy.eval()(tokens)
            copy.advance(tokens[:1, :1], copy.initial_state(1))
