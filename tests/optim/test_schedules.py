import math

import pytest

import dragon_exp
from dragon_exp.launch.check_config import check_config
from dragon_exp.optim.build import settings_at


def settings(*overrides, steps, group=None):
    base = ["optimizer.lr=2", "schedule.total_steps=110", "schedule.warmup_steps=10"]
    config = check_config(dragon_exp.compose([*base, *overrides]))
    return [settings_at(config, group, s - 1) for s in steps]


# The rate at 1-based steps, worked out from the formulas for a peak of 2.
@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        (["schedule=constant"], {1: 0.2, 5: 1, 10: 2, 11: 2, 500: 2}),
        (["schedule=cosine"], {10: 2, 35: 1.1 + 0.9 * math.sqrt(0.5), 60: 1.1, 110: 0.2, 200: 0.2}),
        (["schedule=linear", "schedule.final_scale=0.5"], {35: 1.75, 110: 1, 200: 1}),
        (["schedule=exponential", "schedule.gamma=0.5"], {10: 2, 11: 2, 12: 1, 14: 0.25}),
        (
            ["schedule=step", "schedule.step_size=5", "schedule.gamma=0.1"],
            {15: 2, 16: 0.2, 21: 0.02},
        ),
        (["schedule=wsd", "schedule.decay_fraction=0.4"], {70: 2, 90: 1, 110: 0, 120: 0}),
        (
            ["schedule=noam", "schedule.model_size=16", "schedule.warmup_steps=4"],
            {1: 0.0625, 4: 0.25, 100: 0.05},
        ),
        (
            ["schedule=bitnet", "schedule.warmup_steps=null", "schedule.total_steps=90"],
            {1: 0.4, 5: 2, 45: 2, 60: 2 - 2 / 9, 90: 4 / 3},
        ),
        (
            ["schedule=bitnet", "schedule.warmup_steps=null", "schedule.total_steps=100000"],
            {75: 0.4, 375: 2},
        ),
        (["schedule.warmup_steps=0", "schedule=constant"], {1: 2}),
        (["schedule.total_steps=10"], {10: 2, 11: 0.2}),
    ],
)
def test_learning_rates(overrides, rates):
    assert [lr for lr, _ in settings(*overrides, steps=rates)] == pytest.approx([*rates.values()])


def test_weight_decay_ramps_over_the_second_half():
    steps = [1, 55, 66, 110, 150]
    found = [decay for _, decay in settings("optimizer=bitnet", steps=steps)]
    assert found == pytest.approx([0.1, 0.1, 0.08, 0, 0])
    own = settings("optimizer=bitnet", "groups.a.weight_decay=0.5", steps=steps, group="a")
    assert [decay for _, decay in own] == pytest.approx([0.5, 0.5, 0.4, 0, 0])


def test_a_group_has_its_own_scale_and_schedule():
    own = [
        "groups.a.lr_scale=0.5",
        "groups.a.schedule={name:constant,warmup_steps:0,total_steps:9}",
    ]
    assert [lr for lr, _ in settings(*own, steps=[1, 110], group="a")] == [1, 1]
