"""The neurons and synapses that respond to a word.

The synapse from neuron i to neuron j holds Σ_s γ^(t−s) g_s(i) · x_s(j), with g from the layer
before. It is computed from the activations, since the model's own state is compressed and rotated.
"""

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from dragon_exp.errors import UsageError
from dragon_exp.inference.activations import Text
from dragon_exp.inference.inspection.neurons import (
    G,
    Traces,
    Unit,
    X,
    correlation,
    describe_neuron,
    passages,
)
from dragon_exp.models.dragon.mixers.linear import LinearMixer
from dragon_exp.models.dragon.model import Dragon
from dragon_exp.models.dragon.passes import log_decays

_SHOWN = 4  # neurons, and synapses, for a word
_CANDIDATES = 16  # neurons at each end of the synapses that are tried in a layer
_SPACED = r"[^\W\u0e00-\u0eff\u2e80-\u9fff]"  # a letter of a script that has spaces between words


class Word:
    """Where a word occurs in the text, in any case and not inside another word."""

    def __init__(self, word: str, text: Text) -> None:
        self.word, self.text = word, text
        before = f"(?<!{_SPACED})" if re.match(_SPACED, word[0]) else ""
        after = f"(?!{_SPACED})" if re.match(_SPACED, word[-1]) else ""
        found = list(re.finditer(before + re.escape(word) + after, "".join(text.pieces), re.I))
        if not found:
            raise UsageError(
                f"The word {word!r} is not in the {len(text.tokens):,} tokens that were read. "
                "Raise --max-tokens, or give other --data."
            )
        ends = list(accumulate(map(len, text.pieces)))
        self.firsts = torch.tensor([bisect_right(ends, each.start()) for each in found])
        self.lasts = torch.tensor([bisect_left(ends, each.end()) for each in found])
        self.marks = torch.zeros(len(text.tokens), dtype=torch.bool).index_fill(0, self.lasts, True)


class Responses:
    """Chooses units by their `correlations` [2, L, N] with a word, and describes their traces."""

    def __init__(self, model: Dragon, word: Word, correlations: Tensor) -> None:
        self.model, self.word, self.correlations = model, word, correlations
        neurons = correlations.shape[-1]
        best = correlations[X].flatten().topk(min(_SHOWN, neurons)).indices.tolist()
        units = [(X, place // neurons, place % neurons) for place in best]
        self.neurons: list[Unit] = [unit for unit in units if correlations[unit] > 0]
        layers = () if why_no_synapses(model) else range(1, model.n_layer)
        self.ends = [(self._best(G, layer - 1), self._best(X, layer)) for layer in layers]

    def _best(self, kind: int, layer: int) -> list[Unit]:
        values = self.correlations[kind, layer]
        indices = values.topk(min(_CANDIDATES, len(values))).indices.tolist()
        return [(kind, layer, index) for index in indices]

    @property
    def units(self) -> list[Unit]:
        """Those whose traces `describe` needs."""
        return [*self.neurons, *(unit for ends in self.ends for end in ends for unit in end)]

    def describe(self, traces: Traces) -> dict[str, Any]:
        word, size = self.word, self.model.head_size
        neurons = [
            describe_neuron(unit, traces, word.text, size)
            | {"correlation": float(self.correlations[unit])}
            for unit in self.neurons
        ]
        pairs = []
        for sources, targets in self.ends:
            g, x, marks = traces.of(sources).double(), self._keys(targets, traces), word.marks
            sums = g @ x.T, g.square() @ x.square().T, g[:, marks] @ x[:, marks].T
            for source, row in zip(sources, correlation(*sums, marks).tolist(), strict=True):
                pairs += [(r, source, to) for r, to in zip(row, targets, strict=True) if r > 0]
        synapses = [self._synapse(*pair, traces) for pair in sorted(pairs, reverse=True)[:_SHOWN]]
        count = len(word.lasts)
        return {"word": word.word, "count": count, "neurons": neurons, "synapses": synapses}

    def _keys(self, units: list[Unit], traces: Traces) -> Tensor:
        """[len(units), T]: x, or on a shifted head the x of the token before."""
        model, x = self.model, traces.of(units).double()
        plain = (model.n_head - model.options.shifted_heads) * model.head_size
        is_shifted = torch.tensor([index >= plain for *_, index in units])
        return torch.where(is_shifted[:, None], x.roll(1, 1) * ~self.word.text.is_first, x)

    def _synapse(self, r: float, source: Unit, target: Unit, traces: Traces) -> dict[str, Any]:
        word, text = self.word, self.word.text
        writes = traces.of([source])[0] * self._keys([target], traces)[0]
        logs, head = log_decays(self.model), target[2] // self.model.head_size
        decay = 1.0 if logs is None else logs[head].exp().item()
        held, strength = [], 0.0
        for write, is_first in zip(writes.tolist(), text.is_first.tolist(), strict=True):
            strength = write if is_first else decay * strength + write
            held.append(strength)
        strengths = torch.tensor(held)
        before = strengths[word.firsts - 1] * ~text.is_first[word.firsts]
        return {
            "layer": target[1],
            "from": source[2],
            "to": target[2],
            "correlation": r,
            "before": float(before.mean()),
            "after": float(strengths[word.lasts].mean()),
            "passages": passages(writes, text),
        }


def why_no_synapses(model: Dragon) -> str | None:
    if type(model.mixer) is not LinearMixer:
        name = model.options.mixer if isinstance(model.options.mixer, str) else None
        return (
            "Synapses are defined for model.mixer=linear, and this model has "
            f"{name or type(model.mixer).__name__}."
        )
    return "A synapse joins two layers, and this model has one." if model.n_layer < 2 else None
