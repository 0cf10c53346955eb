"""Averaged weights are what a run validates, saves, samples from and exports."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from safetensors.torch import load_file

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.runs.rows import read_rows
from tests.own_code import fault
from tests.support import FREEZING, assert_identical, assert_same_result
from tests.training.callbacks import support
from tests.training.callbacks.support import (
    REGRESSION,
    assert_same_weights,
    callback,
    train_plainly,
)

EMA = callback("EMAWeightAveraging", decay=0.8)
SAMPLES = ["callbacks=default", "callbacks.samples.temperature=0", "callbacks.samples.tokens=12"]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "make"),
    [
        (EMA, lambda: EMAWeightAveraging(decay=0.8)),
        pytest.param(
            callback("WeightAveraging", use_buffers=False),
            lambda: WeightAveraging(None, False),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            callback("EachEpochWeightAveraging"),
            support.EachEpochWeightAveraging,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ema", "equal", "subclass"],
)
def test_the_saved_average_is_a_plain_trainers_and_resumes_exactly(
    lab, shared_lab, command, overrides, make
):
    own = [*REGRESSION, *overrides]
    whole = shared_lab.reference(*own)
    assert_same_weights(whole, train_plainly(lab, make()))
    assert_close(whole.tensors("training"), shared_lab.reference(*REGRESSION).tensors())
    loss = command("eval", whole.path, "--trust-code")["val/loss"]
    assert loss == pytest.approx(whole.series("val/loss")[12], rel=1e-6)
    for more in (["trainer.stop_at=2"], fault("SIGTERM", 8, validating=True), fault("SIGTERM", 12)):
        lab.train(*own, *more)
    assert_identical(lab.train(*own), whole)


def test_swa_is_the_mean_of_its_steps_and_leaves_earlier_ones_alone(lab, shared_lab):
    plain = lab.train(*REGRESSION, "checkpoint.every=1", "checkpoint.keep_last=12", name="plain")
    own = [*REGRESSION, "callbacks.swa.start=6", "callbacks.swa.every=3"]
    assert (
        lab.train(*own, "trainer.stop_at=4").read("checkpoints/last/checkpoint.json")[
            "checkpoint_format"
        ]
        == 1
    )
    lab.train(*own, "trainer.stop_at=7")
    run = lab.train(*own)
    parts = [plain.tensors(checkpoint=f"step-{step:08}") for step in (6, 9, 12)]
    assert_close(run.tensors(), {k: sum(part[k] for part in parts) / 3 for k in parts[0]})
    assert run.series("val/loss")[4] == plain.series("val/loss")[4]
    assert run.read("checkpoints/last/checkpoint.json")["checkpoint_format"] == 2
    preset = lab.train(*REGRESSION, "callbacks=swa", name="preset")
    parts = [plain.tensors(checkpoint=f"step-{step:08}") for step in range(9, 13)]
    assert_close(preset.tensors(), {k: sum(part[k] for part in parts) / 4 for k in parts[0]})


def test_samples_exports_and_new_runs_take_the_average(lab, command):
    slow = [*callback("EMAWeightAveraging", decay=0.99), *SAMPLES]
    run, plain = lab.train(*slow), lab.train(*SAMPLES, name="plain")
    [sample], [other] = (read_rows(each.path / "samples.jsonl") for each in (run, plain))
    generated = dragon_exp.load(run.path).generate(sample["prompt"], 12, temperature=0, window=16)
    assert generated == sample["text"] != other["text"]
    command("export", run.path, "--out", lab.folder / "out.safetensors")
    torch.testing.assert_close(load_file(lab.folder / "out.safetensors"), run.tensors())
    tuned = lab.train(f"run.init_from={run.path}", "trainer.max_steps=1", name="tuned")
    assert tuned.series("val/loss")[0] == pytest.approx(run.series("val/loss")[12])


@pytest.mark.parametrize("layout", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def test_an_average_moves_between_layouts(lab, shared_lab, layout):
    own = [*REGRESSION, *EMA]
    lab.train(*own, "trainer.stop_at=3")
    cut = fault("SIGTERM", 8, validating=True)
    lab.train(*own, *cut, f"parallel={layout}", "checkpoint.format=sharded")
    run, whole = lab.train(*own), shared_lab.reference(*own)
    assert_same_result(run, whole)
    assert_close(run.tensors(), whole.tensors())


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "hsdp", "gpipe", "tensor", "hybrid"])
def test_an_average_resumes_exactly_on_each_layout(lab, shared_lab, layout):
    own = [*EMA, *FREEZING, *SAMPLES, "callbacks.samples.every=5"]
    whole = lab.train(*own, f"parallel={layout}", name="whole")
    assert_same_result(whole, shared_lab.reference(*own))
    for name, weight in shared_lab.reference(*own).tensors().items():
        assert (whole.tensors()[name] - weight).norm() < 0.02 * weight.norm(), name
    lab.train(*own, f"parallel={layout}", "trainer.stop_at=6")
    assert_identical(lab.train(*own, f"parallel={layout}"), whole)


@pytest.mark.parametrize("layout", ["single", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_a_callback_may_replace_the_weights_and_keep_sharded_state(lab, layout):
    own = [*REGRESSION, *callback("HandwrittenAverage"), f"parallel={layout}"]
    lab.train(*own, "trainer.stop_at=5")
    run = lab.train(*own)
    plain = train_plainly(lab, average := support.HandwrittenAverage())
    assert_close(run.tensors(), {k.removeprefix("model."): x for k, x in average.average.items()})
    assert_close(run.tensors("training"), dict(plain.model.state_dict()))


@pytest.mark.slow
def test_an_average_that_the_checkpoint_lacks_starts_anew(lab):
    lab.train(*REGRESSION, "trainer.stop_at=11")
    run = lab.train(*REGRESSION, *callback("Mean"))
    assert "the average starts anew" in (run.path / "train.log").read_text()
    assert_close(run.tensors(), run.tensors("training"))


@pytest.mark.parametrize(
    ("layout", "average"), [("ddp", EMA), pytest.param("fsdp", [], marks=pytest.mark.slow)]
)
def test_ranks_validate_the_running_statistics_that_are_saved(lab, command, layout, average):
    own = ["model=custom", "model._target_=tests.own_code.Normalized", "trainer.max_steps=4"]
    run = lab.train(*own, *average, f"parallel={layout}")
    loss = command("eval", run.path, "--trust-code")["val/loss"]
    assert loss == pytest.approx(run.series("val/loss")[4], rel=1e-6)


def test_the_average_is_part_of_the_result(lab):
    lab.train(*REGRESSION, *EMA, "trainer.stop_at=1")
    for changed in ([], callback("EMAWeightAveraging", decay=0.9)):
        with pytest.raises(UsageError, match=r"other settings .*decay: 0.8 ->"):
            lab.train(*REGRESSION, *changed)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*EMA, "callbacks=swa"], "both average the weights. Keep one"),
        (["callbacks=swa", "callbacks.again.name=swa"], "both average the weights. Keep one"),
        (["callbacks.swa.start=13"], "after the run has ended"),
        (["callbacks=swa", "parallel=deepspeed_zero"], "Use parallel=fsdp or ddp"),
        ([*EMA, "parallel=deepspeed_zero"], "Use parallel=fsdp or ddp"),
    ],
)
def test_an_average_that_cannot_work_is_refused(lab, overrides, message):
    with pytest.raises(UsageError, match=message):
        lab.train(*overrides)
    assert not (lab.folder / "run").exists()
