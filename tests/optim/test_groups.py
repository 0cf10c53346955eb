import pytest

from dragon_exp import UsageError
from dragon_exp.config.schema import GroupConfig
from dragon_exp.models.build import meta_model
from dragon_exp.models.config import GptConfig
from dragon_exp.optim.groups import Groups, select

NAMES = ["embed.weight", "encoder", "encoder_v", "blocks.1.w", "blocks.10.w"]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("encoder", ["encoder"]),
        ("encoder*", ["encoder", "encoder_v"]),
        ("embed", ["embed.weight"]),
        ("blocks.1", ["blocks.1.w"]),
        ("re:_v$|10", ["encoder_v", "blocks.10.w"]),
    ],
)
def test_patterns(pattern, found):
    assert select(pattern, NAMES, "key") == found


def test_the_last_match_wins():
    model = meta_model(GptConfig(n_layer=1), 9)
    groups = Groups({"all": GroupConfig("*"), "embed": GroupConfig()}, model)
    assert groups.members("embed") == ["embed.weight"]
    assert len(groups.members("all")) == 7
    with pytest.raises(UsageError, match=r"groups.embed is empty"):
        Groups({"embed": GroupConfig(), "all": GroupConfig("*")}, model)


def test_frozen_weights_and_their_state_stay_bit_identical(lab, capsys):
    window = ["groups.decoder.freeze_from=4", "groups.decoder.freeze_until=8"]
    kept = ["checkpoint.every=1", "checkpoint.keep_last=12"]
    run = lab.train("freeze=embeddings", *window, *kept)

    def at(step, part="model"):
        return run.tensors(part, f"step-{step:08d}")

    assert at(1)["embed.weight"].equal(at(12)["embed.weight"])
    moved = [not at(s)["decoder"].equal(at(s + 1)["decoder"]) for s in range(1, 12)]
    assert moved == [True] * 3 + [False] * 4 + [True] * 4
    assert at(4, "optimizer")["decoder/exp_avg"].equal(at(8, "optimizer")["decoder/exp_avg"])
    steps = {k: int(v) for k, v in at(12, "optimizer").items() if k.endswith("/step")}
    assert steps == {
        "decoder/step": 8,
        "encoder/step": 12,
        "encoder_v/step": 12,
        "lm_head/step": 12,
    }
    out = capsys.readouterr().out
    assert "Step 4: froze decoder (decoder). 6,144 of 11,264 parameters are trainable." in out
    assert "Step 8: thawed decoder" in out
    assert run.series("train/trainable_parameters")[5] == 6144


@pytest.mark.parametrize("model", ["dragon_tiny", "gpt_tiny"])
@pytest.mark.parametrize(
    ("preset", "trained"), [("layers", {"embed", "lm_head"}), ("all_but_head", {"lm_head"})]
)
def test_freeze_presets(lab, model, preset, trained):
    run = lab.train(f"model={model}", f"freeze={preset}", "trainer.max_steps=1")
    assert {key.split("/")[0].split(".")[0] for key in run.tensors("optimizer")} == trained


def test_muon_takes_the_matrices_that_match(lab):
    run = lab.train("optimizer=muon", "optimizer.match=encoder*", "trainer.max_steps=1")
    taken = [key for key in run.tensors("optimizer") if "momentum" in key]
    assert taken == ["encoder/momentum_buffer", "encoder_v/momentum_buffer"]
