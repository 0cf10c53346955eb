"""Checks that the layer in the source is still the one that the fast executors compute.

They have their own equations and a hand-written backward pass. So a tiny Dragon runs both ways,
and if any output or gradient differs, the layer runs as written.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.models.dragon.mixers.config import ROTARY

EQUATIONS = ("layer", "activation", "norm")
TOKENS = 260  # enough for several chunks
MOST_LAYERS = 8
TOLERANCE = 1e-8
_THREAD = "recognition"


def is_edited(stock: Any, options: DragonConfig) -> bool:
    """Whether `stock` differs from the fast executors, with the nearest options they support."""
    if threading.current_thread().name.startswith(_THREAD):  # this is the tiny Dragon itself
        return False
    keys = {
        "n_layer": min(options.n_layer, MOST_LAYERS),
        "mixer": options.mixer if options.mixer in ROTARY else "linear",
        "shifted_heads": min(options.shifted_heads, 1),
        "decay": options.decay,
        "prenorm": options.prenorm,
    }
    code = tuple(getattr(getattr(stock, name), "__code__", None) for name in EQUATIONS)
    return _is_edited(stock, code, **keys)


@cache
def _is_edited(stock: Any, code: object, **keys: Any) -> bool:
    """`code` is for the cache, since a notebook can reload a method."""
    # A new thread is outside the caller's autocast, inference mode, fake tensors and device.
    with ThreadPoolExecutor(1, _THREAD) as pool:
        return pool.submit(_differs, stock, keys).result()


def _differs(stock: Any, keys: dict[str, Any]) -> bool:
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        try:
            model = stock(11, n_embd=6, n_head=2, n_neurons=16, dropout=0.25, **keys).double()
            for parameter in model.parameters():
                parameter.data.normal_()  # large, so that a clamp or a new gain shows
            tokens, model.row_keys = torch.randint(11, (1, TOKENS)), torch.tensor([7]).int()
            written, fast = (_results(model, name, tokens) for name in ("autograd", "chunked"))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return True  # an edit that does not work at this size, or with a fast executor
    return not all(
        (ours - theirs).abs().max() <= TOLERANCE * ours.abs().max()
        for ours, theirs in zip(written, fast, strict=True)
    )


def _results(model: Any, executor: str, tokens: Tensor) -> list[Tensor]:
    """Logits, state and gradients: in one pass, and then with state, as in generation."""
    model.executor = executor
    outputs, state = [model(tokens[:, :9])], model.initial_state(1)
    for part in (tokens[:, 1:], tokens[:, :1]):
        logits, state = model.advance(part, state)
        outputs.append(logits)
    loss = torch.cat(outputs, 1).sin().sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return [*outputs, *state.layers, *gradients]
