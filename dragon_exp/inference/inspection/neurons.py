"""What each neuron does over a text, and the passages that excite it most."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dragon_exp.inference.activations import Text

X, G = 0, 1  # the two activations of a neuron
Unit = tuple[int, int, int]  # X or G, layer, index

_BANDS = (0, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 1)  # of a token's probability
_PASSAGES = 3
_BEFORE, _AFTER = 40, 12  # characters around a passage's peak


class Statistics:
    """Sums over the tokens. `marks` is bool [W, T]: where each of W words ends."""

    def __init__(self, layers: int, neurons: int, marks: Tensor) -> None:
        self.marks, self.count = marks, marks.shape[1]
        self.sums, self.squares = torch.zeros(2, 2, layers, neurons, dtype=torch.float64)
        self.at_words = torch.zeros(len(marks), 2, layers, neurons, dtype=torch.float64)
        self.peaks, self.fired = torch.zeros(2, layers, neurons)  # of x
        self.peak_places = torch.zeros(layers, neurons, dtype=torch.int64)
        self.active = torch.zeros(2, layers, self.count)  # each token's share of active neurons

    def add(self, layer: int, places: Tensor, x: Tensor, g: Tensor) -> None:
        fires, marks = x > 0, self.marks[:, places].to(x)
        peaks, at = (each.cpu() for each in x.max(0))
        is_higher = peaks > self.peaks[layer]
        self.peaks[layer, is_higher] = peaks[is_higher]
        self.peak_places[layer, is_higher] = places[at[is_higher]]
        self.fired[layer] += fires.sum(0).cpu()
        # With gelu or silu, g is also positive where both of its factors are negative.
        for kind, values, is_active in ((X, x, fires), (G, g, fires & (g > 0))):
            self.sums[kind, layer] += values.sum(0).cpu()
            self.squares[kind, layer] += values.square().sum(0).cpu()
            self.at_words[:, kind, layer] += (marks @ values).cpu()
            self.active[kind, layer, places] = is_active.sum(1).cpu() / x.shape[1]

    def by_layer(self) -> list[dict[str, Any]]:
        """The shares of neurons that are active at a token, and of those that never fire."""
        shares = *self.active.mean(2).tolist(), (self.fired == 0).float().mean(1).tolist()
        return [
            {"layer": layer, "x": x, "g": g, "silent": silent}
            for layer, (x, g, silent) in enumerate(zip(*shares, strict=True))
        ]

    def by_probability(self, probabilities: Tensor) -> list[dict[str, Any]]:
        """For each band of probability that has tokens, each layer's shares of active neurons."""
        bands = []
        for low, high in pairwise(_BANDS):
            inside = (probabilities >= low) & ((probabilities < high) | (high == 1))
            if count := int(inside.sum()):
                x, g = self.active[..., inside].mean(2).tolist()
                bands.append({"low": low, "high": high, "tokens": count, "x": x, "g": g})
        return bands

    def most_excitable(self, count: int, tokens: Tensor) -> list[Unit]:
        """From each layer in turn, the neurons whose peak is furthest above their mean.

        Many neurons peak on the same token, so a layer first gives one neuron for each token.
        """
        ranked = []
        for layer, rise in enumerate(self.peaks - self.sums[X] / self.count):
            order = rise.argsort(descending=True, stable=True)
            order = order[self.peaks[layer, order] > 0]
            earlier, repeats = Counter[int](), []
            for token in tokens[self.peak_places[layer, order]].tolist():
                repeats.append(earlier[token])
                earlier[token] += 1
            best = order[torch.tensor(repeats).argsort(stable=True)[:count]].tolist()
            ranked += [(rank, layer, index) for rank, index in enumerate(best)]
        chosen = sorted((layer, rank, index) for rank, layer, index in sorted(ranked)[:count])
        return [(X, layer, index) for layer, _, index in chosen]

    def correlations(self, word: int) -> Tensor:
        """[2, L, N]: of each activation with the word's ends."""
        return correlation(self.sums, self.squares, self.at_words[word], self.marks[word])


def correlation(sums: Tensor, squares: Tensor, at_marks: Tensor, marks: Tensor) -> Tensor:
    """Pearson's r between values and bool `marks` [T], from their sums. A constant gets 0."""
    count, share = len(marks), float(marks.float().mean())
    variance = squares / count - (sums / count) ** 2
    r = (at_marks - share * sums) / count / (variance * share * (1 - share)).sqrt()
    return r.where((variance > 1e-5 * squares / count) & r.isfinite(), 0).clamp(-1, 1)


class Traces:
    """The value of a few units at every token."""

    def __init__(self, units: Iterable[Unit], tokens: int) -> None:
        self._rows = {unit: row for row, unit in enumerate(sorted(set(units)))}
        self._values = torch.zeros(len(self._rows), tokens)

    def add(self, layer: int, places: Tensor, *activations: Tensor) -> None:
        for kind, values in enumerate(activations):
            if units := [unit for unit in self._rows if unit[:2] == (kind, layer)]:
                rows = slice(self._rows[units[0]], self._rows[units[-1]] + 1)
                self._values[rows, places] = values[:, [unit[2] for unit in units]].T.cpu()

    def of(self, units: Sequence[Unit]) -> Tensor:
        """[len(units), T]"""
        return self._values[[self._rows[unit] for unit in units]]


def describe_neuron(unit: Unit, traces: Traces, text: Text, head_size: int) -> dict[str, Any]:
    (_, layer, index), (trace,) = unit, traces.of([unit])
    return {
        "layer": layer,
        "index": index,
        "head": index // head_size,
        "fires": float((trace > 0).float().mean()),
        "peak": float(trace.max()),
        "passages": passages(trace, text),
    }


def passages(trace: Tensor, text: Text) -> list[dict[str, Any]]:
    """The text around the highest values of `trace` [T]. No passage has another's peak."""
    left, found, pieces = trace.clone(), list[dict[str, Any]](), text.pieces
    while len(found) < _PASSAGES and left.max() > 0:
        peak = int(left.argmax())
        start = peak - _tokens_within(pieces[max(0, peak - _BEFORE) : peak][::-1], _BEFORE)
        stop = peak + 1 + _tokens_within(pieces[peak + 1 : peak + 1 + _AFTER], _AFTER)
        left[start:stop] = 0
        values = [float(f"{value:.4g}") for value in trace[start:stop].tolist()]
        found.append({"start": start, "peak": peak, "tokens": pieces[start:stop], "values": values})
    return found


def _tokens_within(pieces: Sequence[str], characters: int) -> int:
    ends = torch.tensor([len(piece) for piece in pieces]).cumsum(0)
    return int((ends <= characters).sum())
