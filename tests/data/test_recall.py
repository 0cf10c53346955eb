"""`data=recall`, read as a person would: by looking each key up."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dragon_exp
from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import IGNORE
from dragon_exp.data.recall.config import RecallConfig
from dragon_exp.data.recall.dataset import Recall
from tests.support import TINY, Run, assert_same_result, merged


def config(lab, *more, name="run"):
    usual = [each for each in TINY if not each.startswith("data.seq_len")]
    keys = ["data=recall", "data.pairs=2", "data.vocab_size=12", "data.val_max_tokens=123"]
    return dragon_exp.compose(merged(*usual, *keys, f"run.dir={lab.folder / name}", *more))


def train(lab, *more, name="run"):
    return Run(dragon_exp.train(config(lab, *more, name=name)).dir)


@given(st.integers(1, 10), st.integers(0, 9), st.integers(0, 99))
def test_each_key_is_asked_once_and_its_value_is_the_target(pairs, distance, step):
    keys = RecallConfig(pairs=pairs, distance=distance, vocab_size=30, batch_size=4)
    data, other = (Recall(Config(seed=seed, data=keys)) for seed in (0, 1))
    batch = data.batch(step, range(4))
    for inputs, targets in zip(batch["inputs"].tolist(), batch["targets"].tolist(), strict=True):
        stored = dict(zip(inputs[: 2 * pairs : 2], inputs[1 : 2 * pairs : 2], strict=True))
        asked = [(key, x) for key, x in zip(inputs, targets, strict=True) if x != IGNORE]
        assert sorted(asked) == sorted(stored.items()) and len(asked) == pairs
        assert targets[: 2 * pairs + distance] == [IGNORE] * (2 * pairs + distance)
        assert all(key < 10 <= value < 20 for key, value in asked)
        assert sum(token >= 20 for token in inputs) == distance
    assert data.batch(step, range(2, 4))["inputs"].equal(batch["inputs"][2:])
    assert not other.batch(step, range(4))["inputs"].equal(batch["inputs"])
    assert data.fingerprint == other.fingerprint


def test_shifted_keys_learn_it_and_the_accuracy_is_the_share_of_right_values(lab, command):
    keys = ["model.shifted_heads=2", "model.n_layer=1", "model.dropout=0", "data.batch_size=32"]
    run = train(lab, *keys, "trainer.max_steps=120", "trainer.val_every=0", "trainer.log_every=60")
    trained = dragon_exp.load(run.path)
    for distance in (0, 40):
        data = RecallConfig(pairs=2, vocab_size=12, distance=distance)
        batch = Recall(Config(data=data)).validation_batch(range(61))
        with torch.no_grad():
            right = (trained.model(batch["inputs"]).argmax(-1) == batch["targets"]).sum().item()
        report = command("eval", run.path, f"data.distance={distance}")
        assert (report["targets"], report["val/accuracy"]) == (122, pytest.approx(right / 122))
    assert command("eval", run.path, "--max-tokens", 10)["targets"] == 10
    # Guessing between a row's two values gives 0.625.
    assert run.series("val/accuracy")[120] > 0.8


@pytest.mark.slow
def test_a_pipeline_gives_the_same_result(lab):
    run, reference = train(lab, "parallel=gpipe"), train(lab, name="single")
    assert_same_result(run, reference)
    assert run.series("val/accuracy") == pytest.approx(reference.series("val/accuracy"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.pairs=5", "data.vocab_size=15"),
        ("data.vocab_size=13", "multiple of 3"),
        ("task=lm_stream", "lm_stream"),
    ],
)
def test_what_cannot_work_is_refused(lab, override, message):
    with pytest.raises(dragon_exp.UsageError, match=message):
        train(lab, override)
