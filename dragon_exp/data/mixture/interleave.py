"""Which source each row of a run comes from, found without replaying the run.

A source with share p owes its j-th row between rows j/p and (j+1)/p. Each row goes to the source
whose debt falls due first. So after any n rows, a source has given n·p of them, rounded up or down.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise

_BLOCK = 4096  # rows that are dealt at once

Weights = tuple[int, ...]


class Interleaving:
    def __init__(self, weights_from: Mapping[int, Sequence[float]]) -> None:
        """`weights_from` has the sources' weights from row 0 on, and from each later change."""
        self._starts = sorted(weights_from)
        self._weights = [_whole_numbers(weights_from[start]) for start in self._starts]
        self._given = [[0] * len(self._weights[0])]  # each source's rows before each change
        for phase, (start, end) in enumerate(pairwise(self._starts)):
            self._given.append(self._given_in(phase, end - start))

    def locate(self, row: int) -> tuple[int, int]:
        """The row's source, and how many rows that source has given before it."""
        phase = bisect_right(self._starts, row) - 1
        weights = self._weights[phase]
        size = max(_BLOCK, _longest_wait(weights))
        block, offset = divmod(row - self._starts[phase], size)
        source, earlier = _deal(weights, block * size, size)[0][offset]
        return source, self._given[phase][source] + earlier

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows each source gives."""
        phase = bisect_right(self._starts, rows) - 1
        return self._given_in(phase, rows - self._starts[phase])

    def _given_in(self, phase: int, rows: int) -> list[int]:
        added = _deal(self._weights[phase], rows, 0)[1]
        return [sum(pair) for pair in zip(self._given[phase], added, strict=True)]


def _whole_numbers(weights: Sequence[float]) -> Weights:
    """The same proportions, exactly as written: 0.1 is a tenth."""
    exact = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(weight.denominator for weight in exact))
    return tuple(int(weight * scale) for weight in exact)


@lru_cache(maxsize=8)
def _longest_wait(weights: Weights) -> int:
    """No debt is open for more rows than this."""
    return sum(weights) // min(filter(None, weights)) + 3


@lru_cache(maxsize=4)
def _deal(weights: Weights, start: int, rows: int) -> tuple[list[tuple[int, int]], list[int]]:
    """(source, its earlier rows) for `rows` rows from `start` on, and the counts after them.

    Dealing forgets how the shares were rounded once every debt of that time has fallen due. So it
    may begin that long before `start`, from any rounding.
    """
    total, first = sum(weights), max(0, start - _longest_wait(weights))
    counts = [first * weight // total for weight in weights]
    inexact = [source for source, weight in enumerate(weights) if first * weight % total]
    for source in inexact[: first - sum(counts)]:
        counts[source] += 1

    def next_debt(source: int) -> tuple[int, int]:
        return counts[source] * total // weights[source], source

    coming = sorted(next_debt(source) for source, weight in enumerate(weights) if weight)
    owed, dealt = list[tuple[int, int]](), []
    for row in range(first, start + rows):
        while coming and coming[0][0] <= row:
            source = heapq.heappop(coming)[1]
            due = -(-(counts[source] + 1) * total // weights[source])
            heapq.heappush(owed, (due, source))
        source = heapq.heappop(owed)[1]
        dealt.append((source, counts[source]))
        counts[source] += 1
        heapq.heappush(coming, next_debt(source))
    return dealt[start - first :], counts
