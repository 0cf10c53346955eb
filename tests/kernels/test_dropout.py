"""The dropout hash against lowbias32 in plain Python."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dragon_exp.kernels import dropout

words = st.integers(0, 2**32 - 1)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def lowbias32(x):
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return x ^ x >> 16


def keys(*values):
    return torch.tensor(values).to(torch.int32)


@quick
@given(words)
def test_mix_is_lowbias32(word):
    assert dropout.mix_(keys(word)).item() % 2**32 == lowbias32(word)


@quick
@given(words, words, st.integers(-2, 2) | st.integers(-(2**17), 2**17) | words)
def test_a_unit_is_kept_when_its_hash_reaches_p(token, unit, offset):
    # Thresholds close to the hash are the ones that its low bits decide.
    value = lowbias32(token ^ unit)
    least = (value + offset) % 2**32
    assert dropout.keep_mask(least / 2**32, keys(token), keys(unit)).item() == (value >= least)


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 0.9])
def test_keep_rate_holds_overall_and_for_each_token_and_unit(p):
    tokens = dropout.token_keys(dropout.row_keys(0, 0, range(8)), 0, 128).view(-1, 1)
    kept = dropout.keep_mask(p, tokens, dropout.unit_keys(torch.arange(1024))).float()
    assert kept.mean() == pytest.approx(1 - p, abs=2e-3)
    for axis in (0, 1):
        assert (kept.mean(axis) - (1 - p)).abs().max() < 0.08


def test_keys_of_several_sites_are_each_sites_own():
    rows = dropout.row_keys(3, 5, range(2))
    together = dropout.token_keys(rows, keys(0, 1, 2)[:, None], 7, start=4)
    assert torch.equal(together, torch.stack([dropout.token_keys(rows, s, 7, 4) for s in range(3)]))
