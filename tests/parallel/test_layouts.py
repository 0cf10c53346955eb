"""What the layouts hold, and their lossy options."""

import pickle
import sys

import pytest
import torch

from dragon_exp import UsageError
from dragon_exp.checkpoint.tensors import Reader, write_sharded
from dragon_exp.parallel.pipeline.base import cut_stages

# Large enough that the embedding and the head, which some layouts leave whole, are a small part.
DRAGON = ["model.n_neurons=8192", "model.n_layer=1"]
GPT = ["model=gpt_tiny", "model.n_embd=64", "model.n_neurons=512"]
BRIEF = ["trainer.max_steps=1", "data.val_max_tokens=40"]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (DRAGON, ["parallel=fsdp"]),
        (DRAGON, ["parallel=deepspeed_zero", "parallel.zero_stage=3"]),
        (DRAGON, ["parallel=tensor"]),
        (GPT, ["parallel=deepspeed_pipeline"]),
        (GPT, ["parallel=interleaved"]),
    ],
    ids=lambda overrides: overrides[0],
)
def test_two_ranks_hold_half_each(lab, shared_lab, model, layout):
    alone = shared_lab.reference(*model, *BRIEF)
    [whole] = alone.summary["rank_bytes"]
    assert whole == pytest.approx(12 * alone.read("spec.json")["model"]["parameters"], rel=1e-3)
    held = lab.train(*model, *BRIEF, *layout).summary["rank_bytes"]
    assert held == pytest.approx([whole / 2] * 2, rel=0.03)


def test_the_earliest_spans_take_the_remainder():
    assert cut_stages(7, 3) == [range(4), range(4, 6), range(6, 9)]


BF16 = "trainer.precision=bf16"


@pytest.mark.parametrize(
    ("exact", "lossy"),
    [
        (["parallel=deepspeed_pipeline"], "parallel.transport_dtype=bf16"),
        (["parallel=interleaved"], "parallel.transport_dtype=fp16"),
        (["parallel=fsdp", BF16], "parallel.param_dtype=bf16"),
        (["parallel=fsdp"], "parallel.reduce_dtype=bf16"),
    ],
)
def test_lossy_options_change_the_result_a_little(lab, exact, lossy):
    before = lab.train(*exact, name="exact").series("train/grad_norm")
    after = lab.train(*exact, lossy).series("train/grad_norm")
    assert after != before and after[1] == pytest.approx(before[1], rel=0.05)


def test_a_sharded_checkpoints_index_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return (open, (str(tmp_path / "ran"), "w"))

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(UsageError, match="not a plain index"):
        Reader(tmp_path).shapes("model")
    assert not (tmp_path / "ran").exists()


def test_a_sharded_save_opens_no_gpu(tmp_path, monkeypatch):
    """The writer's thread has chosen no device, so every rank's would open cuda:0."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: pytest.fail("opened a GPU"))
    write_sharded(tmp_path, {"model/weight": torch.ones(3)}, None)
    assert Reader(tmp_path).read("model", "weight").tolist() == [1, 1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_pipelines_save_holds_the_state_once_on_rank_zero(lab):
    wide = ["model=gpt_tiny", "model.n_embd=256", "model.n_neurons=4096", "parallel=gpipe"]
    run = lab.train(*wide, *BRIEF, "callbacks.own._target_=tests.measuring.Snapshot")
    held = run.summary["rank_bytes"]
    rises = [run.read(f"snapshot-{rank}.json") for rank in range(2)]
    assert rises[0] < 1.25 * sum(held) and rises[1] < 1.25 * held[1]
