"""The order of a mixture's rows, against exact arithmetic and a plain replay."""

import math
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dragon_exp.data.mixture import interleave
from dragon_exp.data.mixture.interleave import Interleaving

WEIGHT = st.sampled_from([0, 0.004, 0.1, 1 / 3, 0.7, 1, 2, 9]) | st.floats(0.01, 3)
WEIGHTS = st.lists(WEIGHT, min_size=1, max_size=12).filter(any)


def shares_of(weights):
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


@given(WEIGHTS)
def test_any_stretch_has_each_sources_share_within_two_rows(weights):
    order, rows = Interleaving({0: weights}), 9000
    sources, earlier = np.array([order.locate(row) for row in range(rows)]).T
    for source, share in enumerate(shares_of(weights)):
        assert earlier[sources == source].tolist() == list(range(order.counts(rows)[source]))
        ahead = np.cumsum([0, *(sources == source)]) - float(share) * np.arange(rows + 1)
        assert np.abs(ahead).max() < 1 and np.ptp(ahead) < 2


@given(WEIGHTS, st.integers(0, 4000))
def test_a_row_found_directly_is_that_of_a_replay_from_the_start(weights, start):
    whole = interleave._whole_numbers(weights)
    assert interleave._deal(whole, start, 50)[0] == interleave._deal(whole, 0, start + 50)[0][-50:]


@given(WEIGHTS, st.integers(10**9, 10**18))
def test_shares_do_not_drift(weights, rows):
    counts = Interleaving({0: weights}).counts(rows)
    assert sum(counts) == rows
    for count, share in zip(counts, shares_of(weights), strict=True):
        assert math.floor(share * rows) <= count <= math.ceil(share * rows)


def test_a_source_reads_on_where_it_was_when_weights_change():
    order = Interleaving({0: [3, 1, 0], 101: [0, 1, 1], 150: [1, 0, 0]})
    places = [order.locate(row) for row in range(160)]
    assert (order.counts(101), order.counts(150)) == ([76, 25, 0], [76, 50, 24])
    assert sorted(places) == [(i, n) for i, size in enumerate([86, 50, 24]) for n in range(size)]
