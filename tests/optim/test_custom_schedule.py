"""schedule=custom, against torch's schedulers on a real optimizer."""

import pytest
import torch
from torch.optim import lr_scheduler

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.launch.check_config import check_config
from dragon_exp.optim.build import check_settings, settings_at
from tests.support import assert_identical

TORCH = "torch.optim.lr_scheduler"


def falling(step, total_steps, power=1):
    return (1 - step / total_steps) ** power


def own_warmup(step, warmup_steps):
    return torch.tensor(0.5 if step < warmup_steps else 1.0)


class Halving:
    def __init__(self, every):
        self.every = every

    def __call__(self, step):
        return 0.5 ** (step // self.every)


def chained(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 3), lr_scheduler.StepLR(optimizer, 2)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def custom(target, **keys):
    target = target if "." in target else f"{__name__}.{target}"
    more = [f"+schedule.{key}={value}" for key, value in keys.items()]
    return ["schedule=custom", f"schedule._target_={target}", *more]


def config_of(*overrides):
    common = ["optimizer.lr=0.2", "trainer.max_steps=10", "schedule.total_steps=10"]
    return check_config(dragon_exp.compose([*common, *overrides]))


def rates(*overrides):
    config = config_of(*overrides)
    return [settings_at(config, None, step)[0] for step in reversed(range(10))][::-1]


@pytest.mark.parametrize(
    ("target", "keys", "offered"),
    [
        (f"{TORCH}.MultiStepLR", {"milestones": [2, 5]}, {}),
        (f"{TORCH}.CosineAnnealingWarmRestarts", {"T_0": 3, "eta_min": 0.05}, {}),
        (f"{TORCH}.OneCycleLR", {"max_lr": 3, "cycle_momentum": False}, {"total_steps": 10}),
        ("chained", {}, {}),
    ],
)
@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_a_scheduler_gives_torchs_rates_in_any_order(target, keys, offered):
    optimizer, wanted = torch.optim.SGD([torch.zeros(1)], 0.2), []
    make = getattr(lr_scheduler, target.rpartition(".")[2], chained)
    scheduler = make(optimizer, **keys, **offered)
    for _ in range(10):
        wanted.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates(*custom(target, **keys)) == pytest.approx(wanted, rel=1e-12)


def test_a_function_gives_a_factor_and_is_warmed_up_unless_it_does_that_itself():
    assert rates(*custom("falling", power=2))[::5] == pytest.approx([0.2, 0.05])
    assert rates(*custom("Halving", every=3, warmup_steps=2))[:4] == [0.1, 0.2, 0.2, 0.1]
    assert rates(*custom("own_warmup", warmup_steps=2))[:3] == [0.1, 0.1, 0.2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (custom(f"{TORCH}.ReduceLROnPlateau"), "use optimizer=module"),
        (custom(f"{TORCH}.OneCycleLR", max_lr=1), "cycle_momentum=false"),
        (custom(f"{TORCH}.StepLR"), "step_size"),
        (custom(f"{TORCH}.OneCycleLR", max_lr=1, cycle_momentum=False, total_steps=4), "step 9"),
        (custom("falling", total_steps=4), r"gives -1\.25 at step 9"),
        (custom("falling", pwer=4), "pwer"),
        (custom("TORCH"), "neither a function nor a class"),
        (["groups.embed.schedule._target_=builtins.hex"], "gives '0x0' at step 0"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(overrides, message):
    config = config_of(*overrides)
    for group in config.groups.values():
        group.schedule.total_steps = 10
    with pytest.raises(UsageError, match=message):
        check_settings(config, torch.optim.SGD([{"params": [], "group": None}]))


def test_a_run_resumes_exactly_and_its_stored_schedules_need_trust(lab, capsys):
    own = [f"groups.embed.schedule._target_={__name__}.falling", "trainer.max_steps=6"]
    own += custom(f"{TORCH}.ExponentialLR", gamma=0.5)
    whole = lab.train(*own, name="whole")
    assert list(whole.series("train/lr").values()) == [0.01 * 0.5**step for step in range(6)]
    assert whole.series("train/lr/embed")[4] == pytest.approx(0.005)
    run = lab.train(*own, "trainer.stop_at=3")
    assert main(["-cp", str(run.path), "schedule=cosine"]) == 2
    assert "falling. If you trust it" in capsys.readouterr().err
    assert_identical(lab.train(*own), whole)
