"""What a task's loss may return."""

from types import SimpleNamespace

import pytest
import torch

from dragon_exp.step.objective import Objective

ONE, SEVERAL = torch.ones(()), torch.ones(3)


def sums_of(returned):
    task = SimpleNamespace(loss=lambda model, batch: returned)
    return Objective(torch.nn.Identity(), task, torch.device("cpu"), "fp32", False)(None)


@pytest.mark.parametrize("returned", [ONE, (ONE,), (1.0, 3), (SEVERAL, 3), (ONE, SEVERAL)])
def test_a_loss_of_another_form_is_explained(returned):
    with pytest.raises(TypeError, match=r"must return \(loss_sum, count\)"):
        sums_of(returned)


@pytest.mark.parametrize("metric", [SEVERAL, (SEVERAL, 3), (ONE, SEVERAL)])
def test_a_metric_of_several_numbers_is_named(metric):
    with pytest.raises(TypeError, match=r"metric error.* must be one number"):
        sums_of((ONE, 3, {"error": metric}))


def test_a_metric_may_have_an_axis_of_one():
    assert sums_of((ONE, 3, {"error": torch.ones(1)}))[2]["error"] == 1
