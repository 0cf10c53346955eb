"""Each hook of `Callback`, held to a plain Trainer."""

import csv
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger

from dragon_exp import RunError, UsageError
from dragon_exp.step.gradients import MicroBatch
from dragon_exp.training.callbacks.custom import HOOKS, UNUSED_HOOKS
from dragon_exp.training.epochs import Epochs
from dragon_exp.training.joined_batch import JoinedBatch
from tests.own_code import fault
from tests.support import assert_identical, assert_same_result
from tests.training.callbacks import support
from tests.training.callbacks.support import (
    REGRESSION,
    assert_same_weights,
    callback,
    recorded,
    train_plainly,
)

RECORDER = callback("Recorder")
SAVING = ("on_save_checkpoint", "on_load_checkpoint")


def calls(folder, *left_out):
    return [call for call in recorded(folder) if call["hook"] not in left_out]


def nearly(calls):
    return [
        {key: pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for key, x in call.items()}
        for call in calls
    ]


def test_hooks_come_in_a_plain_trainers_order_and_see_the_same(lab):
    train_plainly(lab, support.Recorder())
    run = lab.train(*REGRESSION, *RECORDER)
    # Lightning clears a step's gradients in the next step, and we in the same one.
    ours, theirs = (calls(at, "on_before_zero_grad", *SAVING) for at in (run.path, lab.folder))
    assert ours == nearly(theirs)
    names = [call["hook"] for call in recorded(run.path)]
    before = [first for first, second in pairwise(names) if second == "on_before_zero_grad"]
    assert before == ["on_before_optimizer_step"] * 12


def test_every_hook_of_a_fit_is_called_and_an_interruption_repeats_none(lab, shared_lab):
    with pytest.raises(RunError, match="planted"):
        lab.train(*REGRESSION, *RECORDER, *fault("raise", 1))
    failed = recorded(lab.folder / "run")
    (lab.folder / "run" / "hooks-0.jsonl").unlink()
    for more in (["trainer.stop_at=2"], ["trainer.stop_at=3"], fault("SIGTERM", 8), []):
        run = lab.train(*REGRESSION, *RECORDER, *more)
    assert {call["hook"] for call in failed + recorded(run.path)} == {*HOOKS} - {*UNUSED_HOOKS}
    each_launch = ("setup", "teardown", "on_fit_start", "on_fit_end", "on_train_start")
    each_launch += ("on_train_end", *SAVING)
    whole = shared_lab.reference(*REGRESSION, *RECORDER)
    assert calls(run.path, *each_launch) == calls(whole.path, *each_launch)


@pytest.mark.parametrize("size", [8, 2])
def test_a_callback_changes_the_run_as_it_changes_a_plain_one(lab, size):
    run = lab.train(*REGRESSION, *callback("Tuner"), f"data.micro_batch_size={size}")
    assert_same_weights(run, train_plainly(lab, support.Tuner()))
    expected = {1: 0.8 * 0.9, 4: 0.8 * 0.9**2, 5: 0.8**2 * 0.9**2, 12: 0.8**3 * 0.9**4}
    for step, factor in expected.items():
        assert run.series("train/lr")[step] == pytest.approx(0.05 * factor)
    assert run.series("train/weight_decay")[12] == pytest.approx(0.03)


# Epochs of 5, 5 and 4.8 steps, a schedule, and every kind of state.
BUSY = [*REGRESSION, "data.batch_size=5", "schedule=cosine", "trainer.val_every=2"]
BUSY += [*callback("Tuner"), *callback("Noise"), *callback("Statistics"), "trainer.log_every=3"]
INTERRUPTIONS = {
    "in step 0's validation": fault("SIGTERM", 0, validating=True),
    "in mid-epoch": ["trainer.stop_at=3"],
    "before a validation": fault("SIGTERM", 4),
    "at an epoch's end": fault("SIGTERM", 5),
    "in a validation": fault("SIGTERM", 6, validating=True),
    "in the validation at an epoch's end": fault("SIGTERM", 10, validating=True),
    "in the last validation": fault("SIGTERM", 12, validating=True),
}


def test_callbacks_resume_exactly_from_any_point(lab, shared_lab):
    for where, interruption in INTERRUPTIONS.items():
        assert lab.train(*BUSY, *interruption).summary["status"] == "stopped", where
    run = lab.train(*BUSY)
    assert_identical(run, shared_lab.reference(*BUSY))
    assert run.series("own/epoch") == {5: 0, 10: 1, 12: 2}


def test_a_run_that_stopped_after_step_zeros_validation_forgets_its_metrics(lab):
    own = [*REGRESSION, *callback("Noise"), "data.batch_size=12", "trainer.max_steps=2"]
    assert lab.train(*own, *fault("SIGTERM", 0, validating=True)).checkpoints == ["step-00000000"]
    assert_identical(lab.train(*own), lab.train(*own, name="whole"))


@pytest.mark.parametrize("layout", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def test_hooks_act_on_several_ranks_and_across_layouts(lab, shared_lab, layout):
    own = [*REGRESSION, *callback("Tuner"), *callback("Statistics", sync=True)]
    own += callback("Inspector")
    lab.train(*own, "trainer.stop_at=2")
    cut = fault("SIGTERM", 8, validating=True, rank=1)
    lab.train(*own, *RECORDER, *cut, f"parallel={layout}", "data.micro_batch_size=2")
    run, whole = lab.train(*own), shared_lab.reference(*own)
    assert_same_result(run, whole)
    for key in {key for row in whole.rows for key in row if key.startswith("own/")}:
        assert run.series(key) == pytest.approx(whole.series(key), rel=1e-5), key
    first, second = ([call["hook"] for call in recorded(run.path, rank)] for rank in (0, 1))
    assert first == second and first.count("on_before_backward") == 2 * 6


def test_the_module_stands_in_for_the_model(lab):
    plain = train_plainly(lab, support.Inspector()).trainer.callback_metrics
    run = lab.train(*REGRESSION, *callback("Inspector"))
    for key in ("own/norm", "own/output", "own/total"):
        assert run.series(key)[12] == pytest.approx(plain[key].item(), rel=1e-4), key


@pytest.mark.parametrize(
    ("what", "layout", "message"),
    [
        ("metric", "single", r"Log its compute\(\)"),
        ("attribute", "single", "no attribute 'missing'"),
        pytest.param("save", "fsdp", "only rank 0's part", marks=pytest.mark.slow),
        pytest.param("forward", "gpipe", "has the whole model", marks=pytest.mark.slow),
    ],
)
def test_a_call_that_cannot_work_says_why(lab, what, layout, message):
    with pytest.raises(RunError, match=message):
        lab.train(*callback("Calls", what=what), f"parallel={layout}")


def test_the_trainer_still_writes_lightnings_own_checkpoint(lab):
    run = lab.train(*REGRESSION, *callback("Calls", what="save"), "trainer.max_steps=1")
    saved = torch.load(run.path / "own.ckpt", weights_only=True)["state_dict"]
    assert saved["objective.model.gain"] == 0.5


def test_log_reduces_as_lightnings_does(lab):
    logger = CSVLogger(lab.folder)
    train_plainly(lab, support.Statistics(), logger=logger)
    with open(logger.experiment.metrics_file_path, newline="") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    run = lab.train(*REGRESSION, *callback("Statistics"))
    keys = {key for key in rows[0] if key.startswith("own/")}
    assert keys == {key for row in run.rows for key in row if key.startswith("own/")}
    for key in keys:  # Lightning counts from 0, and does not log its sanity check
        theirs = {int(row["step"]) + 1: float(row[key]) for row in rows if row[key]}
        ours = {step: value for step, value in run.series(key).items() if step}
        assert ours == pytest.approx(theirs, abs=1e-6), key
    sparse = lab.train(*REGRESSION, *callback("Statistics"), "trainer.log_every=50", name="sparse")
    assert sparse.series("own/mean_epoch") == run.series("own/mean_epoch")


@pytest.mark.parametrize(
    ("hook", "first", "lasts"),
    [
        pytest.param("on_train_batch_start", 5, True, marks=pytest.mark.slow),
        ("on_train_batch_end", 5, True),
        ("on_before_optimizer_step", 5, False),
    ],
)
def test_a_callbacks_rate_is_used_logged_and_follows_the_schedule(
    lab, shared_lab, hook, first, lasts
):
    cosine = [*REGRESSION, "schedule=cosine", "groups.first.lr_scale=2"]
    planned = shared_lab.reference(*cosine)
    own = [*cosine, *callback("SetRate", hook=hook, step=4, lr=0.001)]
    before = lab.train(*own, "trainer.stop_at=4").tensors()
    after = lab.train(*own, "trainer.stop_at=5").tensors()
    run = lab.train(*own)
    moved = torch.stack([(after[k] - before[k]).norm() for k in after if k != "again.weight"])
    assert moved.norm() == pytest.approx(0.001 * run.series("train/grad_norm")[5], rel=1e-2)
    for key in ("train/lr", "train/lr/first"):
        rates = planned.series(key)
        changed = range(first, 13 if lasts else first + 1)
        rates |= {step: 0.001 * rates[step] / rates[first] for step in changed}
        assert run.series(key) == pytest.approx(rates), key


def test_the_rate_is_logged_when_every_parameter_has_a_group(lab):
    own = callback("SetRate", hook="on_train_start", step=0, lr=0.001)
    run = lab.train(*REGRESSION, *own, "groups.all.match=*", "trainer.capture=true")
    assert {*run.series("train/lr").values(), *run.series("train/lr/all").values()} == {0.001}


@pytest.mark.parametrize(
    ("hook", "step", "last"),
    [
        ("on_train_start", 0, 1),
        pytest.param("on_train_epoch_start", 6, 7, marks=pytest.mark.slow),
        ("on_train_batch_end", 5, 5),
        pytest.param("on_validation_end", 4, 4, marks=pytest.mark.slow),
        ("on_train_epoch_end", 6, 6),
    ],
)
def test_any_hook_can_end_the_run_which_then_validates_and_saves(lab, hook, step, last):
    own = [*REGRESSION, *RECORDER, *callback("StopIn", hook=hook, step=step)]
    if step:
        assert lab.train(*own, *fault("SIGTERM", last, validating=True)).summary["step"] == last
    run = lab.train(*own)
    assert (run.summary["stop_reason"], run.summary["step"]) == ("callback", last)
    assert max(run.series("val/loss")) == last and f"step-{last:08}" in run.checkpoints
    ends = [call["step"] for call in recorded(run.path) if call["hook"] == "on_train_epoch_end"]
    assert ends == [*range(3, last, 3), last]


@pytest.mark.parametrize(
    "interruption",
    [
        pytest.param(["trainer.stop_at=5"], marks=pytest.mark.slow),
        pytest.param(fault("SIGTERM", 4), marks=pytest.mark.slow),
        fault("SIGTERM", 4, validating=True),
        fault("SIGTERM", 8, validating=True),
    ],
)
def test_lightnings_early_stopping_stops_where_it_does_in_a_plain_trainer(lab, interruption):
    keys = {"monitor": "val/loss", "min_delta": 9, "patience": 1}
    plain = train_plainly(lab, EarlyStopping(**keys))
    own = [*REGRESSION, *callback("EarlyStopping", **keys)]
    assert lab.train(*own, *interruption).summary["status"] == "stopped"
    run = lab.train(*own)
    assert run.summary["step"] == plain.global_step == 8
    assert_same_weights(run, plain)


def test_the_keys_that_decide_where_it_stops_cannot_change(lab):
    own = [*REGRESSION, *callback("EarlyStopping", monitor="val/loss", patience=3)]
    lab.train(*own, "trainer.stop_at=1")
    for change in ("callbacks.earlystopping.patience=5", "trainer.val_every=2"):
        with pytest.raises(UsageError, match=f"other settings .{change.partition('=')[0]}"):
            lab.train(*own, change)


class Sparse(support.Squares):
    """One metric never has a count. With `masked`, neither has the validation's loss."""

    def __init__(self, masked=False):
        self.masked = masked

    def loss(self, model, batch):
        total, count = super().loss(model, batch)
        count *= model.training or not self.masked
        return total, count, {"never": (0.0, 0), "always": (3.0, 2)}


def test_a_metric_whose_count_is_zero_is_not_logged(lab):
    own = [*REGRESSION, f"task._target_={__name__}.Sparse"]
    run = lab.train(*own)
    assert not run.series("train/never") and not run.series("val/never")
    assert {*run.series("train/always").values(), *run.series("val/always").values()} == {1.5}
    with pytest.raises(RunError, match="validation set has no target"):
        lab.train(*own, "+task.masked=true", name="masked")


@given(st.integers(1, 9), st.integers(0, 40), st.integers(0, 200))
def test_an_epoch_has_the_steps_that_start_in_it(batch_size, more, step):
    epochs = Epochs(batch_size + more, batch_size)
    epoch = epochs.at(step)
    assert epoch * epochs.rows <= step * batch_size < (epoch + 1) * epochs.rows
    assert step in epochs.steps(epoch) and epochs.steps(epoch).stop == epochs.steps(epoch + 1).start


@pytest.mark.parametrize(
    "parts",
    [
        [{"x": torch.zeros(2, 3)}, {"x": torch.zeros(2, 4)}],
        [{"x": torch.zeros(2), "text": ["a", "b"]}] * 2,
        [{"x": torch.zeros(2)}, {"y": torch.zeros(2)}],
    ],
)
def test_micro_batches_that_cannot_be_joined_stay_apart(parts):
    joined = JoinedBatch([MicroBatch(part) for part in parts], rows=2)
    assert list(map(id, joined.batch)) == [id(part.data) for part in joined.split()]
    assert list(map(id, joined.batch)) == list(map(id, parts))
