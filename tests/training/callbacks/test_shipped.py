"""Every callback that Lightning ships works or is refused, and docs/lightning.md says which."""

import csv
import importlib
import json
import pkgutil
import re

import pytest
from lightning.pytorch import Callback, callbacks

from dragon_exp import UsageError
from dragon_exp.training.callbacks.custom import HOOKS, REFUSED, UNUSED_HOOKS
from tests.support import ROOT, assert_same_result
from tests.training.callbacks.support import HERE, callback

CSV = ["logger=custom", "logger._target_=lightning.pytorch.loggers.CSVLogger"]
ROWS = {"batch_size_fn._target_": f"{HERE}.rows_of", "batch_size_fn._partial_": True}
# Their keys, in the runs below. Two of a kind cannot share a run.
SHARED = {
    "Callback": {},
    "DeviceStatsMonitor": {},
    "EarlyStopping": {"monitor": "val/loss", "verbose": True},
    "LambdaCallback": {"on_fit_end._target_": "builtins.print", "on_fit_end._partial_": True},
    "LearningRateMonitor": {"log_momentum": True, "log_weight_decay": True},
    "ThroughputMonitor": ROWS,
    "Timer": {},
}
FIRST = {"TQDMProgressBar": {}, "ModelSummary": {}, "EMAWeightAveraging": {"decay": 0.5}}
SECOND = {"RichProgressBar": {"leave": True}, "RichModelSummary": {}, "WeightAveraging": {}}
WORKING = {*SHARED, *FIRST, *SECOND, "ProgressBar"}  # the last is the bars' base class


def shipped():
    """Also those that `lightning.pytorch.callbacks` does not list."""
    names = (
        each.name for each in pkgutil.walk_packages(callbacks.__path__, f"{callbacks.__name__}.")
    )
    found = (each for name in names for each in vars(importlib.import_module(name)).values())
    return {x.__name__: x for x in found if isinstance(x, type) and issubclass(x, Callback)}


def refused():
    return sorted(name for name, cls in shipped().items() if issubclass(cls, tuple(REFUSED)))


def test_each_shipped_callback_is_run_here_or_refused():
    assert shipped().keys() == WORKING | {*refused()} and not WORKING & {*refused()}


def test_the_manuals_tables_have_each_callback_and_hook():
    text = (ROOT / "docs" / "lightning.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.+?) \| (Works|Refused) \|", text, re.MULTILINE)
    status = {name: word for cell, word in rows for name in re.findall(r"`(\w+)`", cell)}
    expected = dict.fromkeys(WORKING, "Works") | dict.fromkeys(refused(), "Refused")
    assert {name: status.get(name) for name in expected} == expected
    text = (ROOT / "docs" / "callbacks.md").read_text(encoding="utf-8")
    quoted = {*re.findall(r"`([\w*]+)`", text)}
    assert {*HOOKS} - {*UNUSED_HOOKS} <= quoted and {"on_test_*", "on_predict_*"} <= quoted


@pytest.mark.parametrize("name", refused())
def test_a_refusal_comes_before_launch_and_says_what_to_use(lab, name):
    with pytest.raises(UsageError, match=rf"callbacks.{name.lower()}: {name} .*\. Use \S+"):
        lab.train(*callback(name))
    assert not (lab.folder / "run").exists()


def test_spike_detection_still_cannot_load_its_state():
    with pytest.raises(AttributeError, match="running"):
        callbacks.SpikeDetection().load_state_dict(callbacks.SpikeDetection().state_dict())


def chosen(kinds):
    return [word for name, keys in (SHARED | kinds).items() for word in callback(name, **keys)]


@pytest.mark.parametrize(
    ("layout", "kinds"),
    [
        ("single", FIRST),
        pytest.param("single", SECOND, marks=pytest.mark.slow),
        ("ddp", FIRST),
        ("fsdp", SECOND),
        pytest.param("ddp", SECOND, marks=pytest.mark.slow),
        pytest.param("fsdp", FIRST, marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_the_others_work_together_across_a_resume(lab, shared_lab, capfd, layout, kinds):
    experiment = ["optimizer=muon", "groups.embed.lr_scale=0.5"]
    average = next(callback(name, **keys) for name, keys in kinds.items() if "Averaging" in name)
    reference = shared_lab.reference(*experiment, *average)
    own = [*experiment, *chosen(kinds), *CSV]
    lab.train(*own, "trainer.stop_at=6")
    capfd.readouterr()
    run = lab.train(*own, f"parallel={layout}")
    assert_same_result(run, reference, muon=True)

    with (run.path / "lightning_logs" / "version_1" / "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))

    def logged(name):
        return {int(row["step"]): float(row[name]) for row in rows if row[name]}

    for name, key in (("lr-Muon/muon", "train/lr"), ("lr-Muon/embed", "train/lr/embed")):
        assert logged(name) == {step: run.series(key)[step + 1] for step in range(6, 12)}
    assert [*logged("DeviceStatsMonitor.on_train_batch_start/cpu_percent")] == [*range(6, 12)]
    share = 8 if layout == "single" else 4
    assert logged("train/samples") == {step: share * (step - 5) for step in range(6, 12)}
    log = (run.path / "train.log").read_text()
    assert log.count("Metric val/loss improved") == 3
    assert kinds is SECOND or re.search(r"\d \| embed +\| Embedding +\| 4.1 K", log)
    manifest = json.dumps(run.read("checkpoints/last/checkpoint.json")["state"])
    assert float(re.search(r'\["train", ([\d.]+)\]', manifest)[1]) > 0  # the Timer's
    if layout == "single":  # the other ranks have the streams of the process that forked them
        printed = capfd.readouterr().out
        assert "12/12" in printed and "val/loss" in printed and "step 12/12" not in printed
        assert "Embedding" in printed and "Experiment(" in printed  # the summary, and the lambda


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["deepspeed_zero", "gpipe"])
def test_the_monitors_work_on_other_layouts(lab, shared_lab, layout):
    run = lab.train(*chosen({}), *CSV, f"parallel={layout}")
    assert_same_result(run, shared_lab.reference())
    assert "lr-AdamW" in (run.path / "lightning_logs" / "version_0" / "metrics.csv").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (callback("LearningRateMonitor"), "logger=none. Choose a logger"),
        ([*callback("TQDMProgressBar"), *callback("RichProgressBar")], "bars. Keep one"),
        (callback("OnlyTests"), "only in Trainer.test"),
        ([*callback("Tuner"), f"callbacks.again._target_={HERE}.Tuner"], "state_key that differs"),
        ([*callback("Tuner"), "parallel=gpipe"], "on_before_backward, which parallel=gpipe"),
        ([*callback("Recorder"), "parallel=deepspeed_zero"], "Use parallel=fsdp or ddp"),
        ([*callback("Recorder"), "trainer.capture=true"], "a callback has on_before_backward"),
        (["callbacks.old._target_=pytorch_lightning.Callback"], "from lightning.pytorch, not"),
    ],
)
def test_a_callback_that_would_be_ignored_or_fail_is_refused(lab, overrides, message):
    with pytest.raises(UsageError, match=message):
        lab.train(*overrides)
    assert not (lab.folder / "run").exists()
