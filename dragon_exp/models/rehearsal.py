"""Runs a changed Dragon or GPT on a few tokens, to learn which inherited methods still hold.

A subclass inherits `stages` and `advance`. They skip an overridden `forward`, and `advance` forgets
whatever a layer reads from earlier tokens outside its mixer. Such a model must not offer them.
"""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dragon_exp.config.schema import ModelConfig
from dragon_exp.errors import UsageError
from dragon_exp.models.contracts import Isolating, Replayable, Staged, State, Stateful, Watched

TOKENS = 12
TOLERANCE = 1e-3  # of the largest value; fp32 rounding stays a hundred times below it
_FAILURES = (RuntimeError, ValueError, IndexError, TypeError, AttributeError)


class Findings(NamedTuple):
    withdrawn: dict[type, str]  # each protocol that the model must not offer, with the reason
    draws: bool  # whether it draws from torch's generator in training


def rehearse(config: ModelConfig, build: Callable[[ModelConfig], Any], vocab_size: int) -> Findings:
    """`build` makes a model on the CPU. Raises `UsageError` for a key that the code ignores."""
    config = config.shrunk()
    model, tokens = build(config), torch.randint(vocab_size, (2, TOKENS))
    for parameter in model.parameters():  # a gate that starts at zero would hide what it gates
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    model.row_keys, before = torch.arange(2, dtype=torch.int32), torch.get_rng_state()
    trained = model.train()(tokens)
    draws = not torch.equal(before, torch.get_rng_state())
    logits = model.eval()(tokens)
    _check_keys(config, build, model, tokens, logits, trained)
    name, withdrawn = type(model).__name__, dict[type, str]()
    for protocols, run, problem in _TRIALS:
        applies = protocols[0] not in withdrawn and isinstance(model, protocols[0])
        if applies and not _gives(partial(run, model, tokens), logits):
            withdrawn |= dict.fromkeys(protocols, problem.format(name))
    return Findings(withdrawn, draws)


def _check_keys(
    config: Any, build: Any, model: Any, tokens: Tensor, logits: Tensor, trained: Tensor
) -> None:
    ignored = ["dropout"] if getattr(config, "dropout", 0) and torch.equal(trained, logits) else []
    for key, changes in config.defaults_to_try().items():
        other = build(dataclasses.replace(config, **changes))
        other.load_state_dict(model.state_dict(), strict=False)
        if _gives(partial(other.eval(), tokens), logits, TOLERANCE / 10):
            ignored.append(key)
    if ignored:
        raise UsageError(
            f"model.{ignored[0]} has no effect on {type(model).__name__}, whose own code does not "
            "apply it. Apply it as the built-in layer does, or leave the key at its default."
        )
    if hasattr(getattr(model, "mixer", None), "chunk"):
        by_token = copy.deepcopy(model)
        by_token.executor, model.executor = "recurrent", "autograd"
        model.mixer.chunk_size = TOKENS // 2 - 1
        if not _gives(partial(by_token, tokens), model(tokens)):
            raise UsageError(
                f"The methods token and chunk of {type(model.mixer).__name__} give different "
                "results. Correct one, or remove chunk to run a token at a time."
            )


def _gives(run: Callable[[], Tensor], expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    try:
        return bool((run() - expected).abs().max() <= tolerance * expected.abs().max())
    except _FAILURES:
        return False


def _by_stages(model: Any, tokens: Tensor) -> Tensor:
    """As in a pipeline, other rows pass between one stage and the next."""
    x, others = tokens, tokens.flip(1)
    for stage in model.stages():
        x, others = stage.run(x, None), stage.run(others, None)
    return x


def _with_state(model: Any, tokens: Tensor) -> Tensor:
    state, outputs = model.initial_state(len(tokens)), []
    for part in tokens.split([5, 1, TOKENS - 6], 1):
        logits, state = model.advance(part, state)
        outputs.append(logits)
    return torch.cat(outputs, 1)


def _in_place(model: Any, tokens: Tensor) -> Tensor:
    state = State(model.initial_state(len(tokens)).layers, torch.tensor(0))
    with model.constant_weights():
        return torch.cat([model.advance_(part, state) for part in tokens.split(1, 1)], 1)


def _watched(model: Any, tokens: Tensor) -> Tensor:
    depths: list[int] = []
    model.watch(tokens, model.initial_state(len(tokens)), lambda depth, *_: depths.append(depth))
    if depths != list(range(model.n_layer)):
        raise ValueError("A layer was not observed.")
    return model(tokens)


def _isolated(model: Any, tokens: Tensor) -> Tensor:
    """The logits, plus whatever a change to a first document does to the second."""
    starts = (torch.arange(TOKENS) == TOKENS // 2).expand_as(tokens)
    changed = torch.where(starts.cumsum(1) == 0, tokens.flip(0), tokens)
    leak = model(tokens, starts=starts) - model(changed, starts=starts)
    return model(tokens) + leak * starts.cumsum(1)[..., None]


_TRIALS: list[tuple[tuple[type, ...], Callable[[Any, Tensor], Tensor], str]] = [
    (
        (Staged,),
        _by_stages,
        "the stages of {} do not give what its forward gives. Override read, layer or write, not "
        "forward, and pass nothing between them but the stream",
    ),
    (
        (Stateful, Replayable, Watched),
        _with_state,
        "{} gives other logits from its state than from forward. Override read, layer or write, "
        "not forward, and read earlier tokens only in a mixer",
    ),
    ((Replayable,), _in_place, "advance_ of {} does not give what its forward gives"),
    (
        (Isolating,),
        _isolated,
        "in {}, a document sees the one before it. Pass starts on from forward, and apply it "
        "wherever a token reads earlier ones",
    ),
    ((Watched,), _watched, "the layer of {} does not call both layer.mix and layer.decode"),
]
