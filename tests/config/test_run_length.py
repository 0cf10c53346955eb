"""trainer.max_tokens and trainer.max_epochs are other ways to give trainer.max_steps."""

import math

import pytest
import yaml

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from tests.support import Run, assert_identical

NO_STEPS = "trainer.max_steps=null"
STEP = 8 * 16  # tokens


def test_tokens_give_the_run_that_steps_give(lab, shared_lab):
    run = lab.train(NO_STEPS, f"trainer.max_tokens={11 * STEP + 1}")
    assert_identical(run, shared_lab.reference())
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (stored["trainer"]["max_steps"], stored["schedule"]["total_steps"]) == (12, 12)
    assert lab.train(NO_STEPS, f"trainer.max_tokens={14 * STEP}").summary["step"] == 14
    with pytest.raises(UsageError, match=r"trainer.max_steps: 14 -> 2\b"):
        lab.train(NO_STEPS, f"trainer.max_tokens={2 * STEP}")


def test_epochs_count_the_windows(lab, command):
    overrides = [NO_STEPS, "trainer.max_epochs=0.2", f"data.path={lab.text}"]
    windows = int(0.9 * len(lab.text.read_bytes())) // 16 - 1
    steps = math.ceil(windows / 5 / 8)
    assert lab.train(*overrides, "trainer.stop_at=2").summary["step"] == 2
    assert lab.train(*overrides).summary["step"] == steps
    assert command("plan", *lab.overrides(*overrides, name="planned"))["batch"]["steps"] == steps


def test_a_bundles_stages_take_epochs_and_continue_when_raised(lab):
    stages = [
        {"name": "first", "overrides": [f"trainer.max_tokens={STEP}"]},
        {"name": "second", "init_from": "first", "overrides": ["trainer.max_epochs=0.01"]},
    ]
    shared = [each for each in lab.overrides(NO_STEPS) if not each.startswith("run.")]
    (file := lab.folder / "two.yaml").write_text(yaml.dump({"overrides": shared, "stages": stages}))
    words = ["bundle", str(file), f"run.dir={lab.folder / 'both'}"]
    assert main(words) == 0 and main([*words, "second:trainer.max_epochs=0.06"]) == 0
    second = Run(lab.folder / "both" / "second")
    windows = second.read("spec.json")["data"]["windows_per_epoch"]
    assert second.summary["step"] == math.ceil(0.06 * windows / 8) > 1
    assert not (lab.folder / "both" / ".superseded").exists()


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        (["experiment=paper", "trainer.max_tokens=1e9"], (500, 10**9, None)),
        (["experiment=tokens"], (500, 999, None)),
        (["experiment=tokens", "trainer.max_steps=7"], (7, None, None)),
        (["experiment=tokens", "trainer.max_epochs=2"], (500, None, 2)),
        (["experiment=tokens", "debug=smoke"], (4, None, None)),
    ],
)
def test_an_override_replaces_a_presets_length(tmp_path, overrides, length):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "tokens.yaml").write_text(
        "# @package _global_\ntrainer: {max_steps: null, max_tokens: 999}"
    )
    trainer = dragon_exp.compose(overrides, config_dir=tmp_path).trainer
    assert (trainer.max_steps, trainer.max_tokens, trainer.max_epochs) == length


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.max_steps=500 trainer.max_tokens=9", "both give the run's length"),
        ("trainer.max_epochs=1 trainer.max_tokens=9", "both give the run's length"),
        ("trainer.max_steps=null", "must be a whole number"),
        ("trainer.max_tokens=9 trainer.val_every=${trainer.max_steps}", "is not known yet"),
    ],
)
def test_refusals(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        dragon_exp.train(dragon_exp.compose([*overrides.split(), f"run.root={tmp_path}"]))


def test_a_config_edited_to_have_two_lengths_is_refused():
    config = dragon_exp.compose(["trainer.max_tokens=999"])
    config.trainer.max_steps = 10
    with pytest.raises(UsageError, match="both give the run's length"):
        dragon_exp.train(config)
