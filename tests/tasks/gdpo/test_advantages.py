"""Against values worked out by hand, and a version in plain Python."""

import math
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dragon_exp.tasks.gdpo.advantages import advantages, token_losses
from dragon_exp.tasks.gdpo.config import GdpoConfig

HARD, EASY = [[0, 1, 2, 3]], [[6, 2, 4, 4]]


def found(hard, easy, running=None, **keys):
    rewards = (torch.tensor(x, dtype=torch.float64) for x in (hard, easy))
    values, running = advantages(*rewards, GdpoConfig(**keys), running)
    return values.flatten().tolist(), running


# hard is (-3, -1, 1, 3) / √5 in its group. The sum of two such with correlation c has the variance
# 2 + 2c. `easy` is what the gate leaves, standardized.
@pytest.mark.parametrize(
    ("keys", "easy", "correlation"),
    [
        ({"gate": "off"}, [2**0.5, -(2**0.5), 0, 0], -(0.1**0.5)),
        # (0, 2, 4, 4): a hard reward at the threshold passes
        ({"gate": "fixed"}, np.array([-5, -1, 3, 3]) / 11**0.5, 7 / 55**0.5),
        # (0, 0, 4, 4): the median is 1.5
        ({"gate": "percentile"}, [-1, -1, 1, 1], 2 / 5**0.5),
        # (0, 0, 0, 4): the quantile is interpolated to 2.1
        ({"gate_percentile": 0.7}, np.array([-1, -1, -1, 3]) / 3**0.5, 3 / 15**0.5),
    ],
)
def test_each_gate_gives_the_worked_advantages_and_loss(keys, easy, correlation):
    expected = (np.array([-3, -1, 1, 3]) / 5**0.5 + easy) / (2 + 2 * correlation) ** 0.5
    values, _ = found(HARD, EASY, **keys)
    assert values == pytest.approx(expected, abs=1e-5)
    ratios = torch.tensor([0.5, 1.5, 0.9, 1.5])
    losses, _ = token_losses(ratios.log(), torch.tensor(values), GdpoConfig(**keys))
    counted = [0.5 if expected[0] > 0 else 0.8, 1.5, 0.9, 1.2]  # the less favourable of the two
    assert losses.tolist() == pytest.approx(-expected * counted, abs=1e-5)


def test_grpo_adds_first_and_so_loses_what_gdpo_keeps():
    hard, easy = [[0, 1], [0, 1]], [[0, 0], [0, 1]]
    assert found(hard, easy, gate="off", algorithm="grpo")[0] == pytest.approx([-1, 1] * 2, 1e-5)
    expected = np.array([-1, 1, -2, 2]) / 2.5**0.5
    assert found(hard, easy, gate="off")[0] == pytest.approx(expected, 1e-5)


def test_running_averages_start_at_the_first_batch():
    first, running = found([[0, 1]], [[0, 1]], advantage_ema_decay=0.75)  # sums of ±2
    assert first == pytest.approx([-1, 1], 1e-5) and running == pytest.approx((0, 4), 1e-5)
    second, running = found([[0, 1]], [[0, 0]], running, advantage_ema_decay=0.75)  # of ±1
    assert running == pytest.approx((0, 3.25), 1e-5)
    assert second == pytest.approx([-(3.25**-0.5), 3.25**-0.5], 1e-5)


def standardized(values):
    mean, variance = statistics.fmean(values), statistics.pvariance(values)
    return [(x - mean) / math.sqrt(variance + 1e-6) for x in values]


def plainly(groups, config):
    sums, weights = [], (config.hard_weight, config.easy_weight)
    for group in groups:
        hard = [h for h, _ in group]
        threshold = {
            "off": -math.inf,
            "fixed": config.gate_threshold,
            "percentile": np.quantile(hard, config.gate_percentile),
        }[config.gate]
        easy = [e if h >= threshold else 0 for h, e in group]
        if config.algorithm == "gdpo":
            hard, easy = standardized(hard), standardized(easy)
        added = [weights[0] * h + weights[1] * e for h, e in zip(hard, easy, strict=True)]
        sums += added if config.algorithm == "gdpo" else standardized(added)
    most = config.advantage_clip or math.inf
    return np.clip(standardized(sums) if config.algorithm == "gdpo" else sums, -most, most)


_REWARDS = st.tuples(st.integers(-2, 2), st.floats(0, 3))


@given(
    st.integers(2, 5).flatmap(
        lambda n: st.lists(st.lists(_REWARDS, min_size=n, max_size=n), min_size=1, max_size=4)
    ),
    st.fixed_dictionaries(
        {
            "algorithm": st.sampled_from(["gdpo", "grpo"]),
            "gate": st.sampled_from(["off", "fixed", "percentile"]),
            "gate_threshold": st.sampled_from([-1, 0.5, 1]),
            "gate_percentile": st.sampled_from([0, 0.3, 0.5, 1]),
            "hard_weight": st.floats(0, 3),
            "easy_weight": st.floats(0, 3),
            "advantage_clip": st.none() | st.floats(0.1, 2),
        }
    ),
)
def test_advantages_equal_plain_python(groups, keys):
    hard, easy = ([[pair[at] for pair in group] for group in groups] for at in (0, 1))
    assert found(hard, easy, **keys)[0] == pytest.approx(
        plainly(groups, GdpoConfig(**keys)), abs=1e-7
    )


@pytest.mark.parametrize("keys", [{}, {"algorithm": "grpo"}, {"advantage_ema_decay": 0.9}])
@pytest.mark.parametrize("value", [0, 0.1, 1e14 / 3])
def test_equal_rewards_give_no_advantage(value, keys):
    assert found([[value] * 7] * 2, [[value] * 7] * 2, **keys)[0] == [0] * 14


def test_the_clip_stops_a_gradient_only_past_the_side_that_gains():
    log_ratio = torch.tensor([0.5, 0.5, 1.1, 1.5, 1.5]).log().requires_grad_()
    advantage = torch.tensor([2.0, -2, 2, 2, -2])
    losses, is_clipped = token_losses(log_ratio, advantage, GdpoConfig(policy_weight=0.5))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-0.5, 0.8, -1.1, -1.2, 1.5])
    assert log_ratio.grad.tolist() == pytest.approx([-0.5, 0, -1.1, 0, 1.5])
    assert is_clipped.tolist() == [False, True, False, True, False]


def test_without_a_clip_only_the_ratios_logarithm_is_bounded():
    losses, _ = token_losses(torch.tensor([1.0, 500]), torch.ones(2), GdpoConfig(ratio_clip=None))
    assert losses.tolist() == pytest.approx([-math.e, -math.exp(20)])
