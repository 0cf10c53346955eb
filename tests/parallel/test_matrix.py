"""Every layout gives the one-process result.

Each run takes 12 steps in fp32, with dropout, a clip that binds, accumulation, unevenly masked
rows, and a validation set that does not divide among the ranks.
"""

import pytest

from dragon_exp import UsageError
from tests.support import FREEZING, assert_same_result

FOUR = "parallel.devices=4"
LAYOUTS = {
    "single": ["parallel=single"],
    "ddp": ["parallel=ddp"],
    "fsdp": ["parallel=fsdp"],
    "hsdp 2x2": ["parallel=hsdp"],
    "zero 1": ["parallel=deepspeed_zero", "parallel.zero_stage=1"],
    "zero 2": ["parallel=deepspeed_zero", "parallel.zero_stage=2"],
    "zero 3": ["parallel=deepspeed_zero", "parallel.zero_stage=3"],
    "deepspeed_pipeline": ["parallel=deepspeed_pipeline"],
    "deepspeed_pipeline 2x2": ["parallel=deepspeed_pipeline", FOUR],
    "gpipe": ["parallel=gpipe"],
    "gpipe 2x2": ["parallel=gpipe", FOUR],
    "interleaved": ["parallel=interleaved"],
    "interleaved 2x2": ["parallel=interleaved", FOUR],
    "tensor": ["parallel=tensor"],
    "tensor contiguous": ["parallel=tensor", "parallel.partition=contiguous"],
    "hybrid fsdp 2x2": ["parallel=hybrid"],
    "hybrid ddp 2x2": ["parallel=hybrid", "parallel.data_parallel=ddp"],
}
GPT, MUON = "model=gpt_tiny", "optimizer=muon"
# ZeRO cannot freeze in mid-run, so it is held to a group that is always frozen.
ALWAYS_FROZEN = ["groups.embed.freeze_from=0", "groups.lm_head.lr_scale=0.5"]


def check(lab, shared_lab, experiment, execution):
    reference = shared_lab.reference(*experiment)
    rows = 4 if "parallel=tensor" in execution else 2  # its ranks each read all 8
    run = lab.train(*experiment, f"data.micro_batch_size={rows}", *execution)
    assert_same_result(run, reference, muon=MUON in experiment)
    for name, weight in reference.tensors().items():  # the checkpoint is put together rightly
        assert (run.tensors()[name] - weight).norm() < 0.02 * weight.norm(), name
    assert run.tensors("optimizer").keys() == reference.tensors("optimizer").keys()
    return run


@pytest.mark.parametrize("optimizer", ["optimizer=adamw", MUON])
@pytest.mark.parametrize("model", ["model=dragon_tiny", GPT])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_the_one_process_result(lab, shared_lab, layout, model, optimizer):
    is_zero = layout.startswith("zero")
    experiment = [model, optimizer, *(ALWAYS_FROZEN if is_zero else FREEZING)]
    if (is_zero and optimizer == MUON) or (model == GPT and layout.startswith(("tensor", "hyb"))):
        with pytest.raises(UsageError, match="Use parallel=fsdp"):
            lab.train(*experiment, *LAYOUTS[layout])
        assert not (lab.folder / "run").exists()
        return
    run = check(lab, shared_lab, experiment, LAYOUTS[layout])
    assert min(run.series("train/grad_norm").values()) > 0.1  # the clip binds
    ranks = 1 if layout == "single" else 4 if "2x2" in layout else 2
    assert len(run.summary["rank_bytes"]) == ranks


def test_zero_refuses_freezing_in_mid_run(lab):
    with pytest.raises(UsageError, match=r"groups.embed in mid-run. Use parallel=fsdp"):
        lab.train("parallel=deepspeed_zero", *FREEZING)


RECOMPUTE, SEQUENCE = "memory.recompute_every=1", "parallel.sequence_parallel=true"
CAPTURE = "trainer.capture=true"
DECAY = ["model.decay=learned", *FREEZING]
FIRST_STAGE_FROZEN = [GPT, "groups.low.match=re:embed|blocks.[01]", "groups.low.freeze_until=6"]
VALUE_CLIP = ["optimizer=sgd", "optimizer.momentum=0.9", "optimizer.clip_norm=null"]
VALUE_CLIP += ["optimizer.clip_value=0.01"]
OPTIONS = {
    "micro-batches of 1": (FREEZING, ["data.micro_batch_size=1"]),
    "dense": (DECAY, ["model.executor=dense"]),
    "recurrent": (DECAY, ["model.executor=recurrent"]),
    "recompute by 3": (DECAY, ["memory.recompute_every=3"]),
    "lean": (DECAY, ["memory=lean"]),
    "captured": (DECAY, [CAPTURE]),
    "any kernels": (DECAY, ["trainer.deterministic=false"]),
    "fsdp lean": (FREEZING, ["parallel=fsdp", "memory=lean"]),
    "tensor lean": (DECAY, [*LAYOUTS["tensor contiguous"], "memory=lean"]),
    "ddp buckets": (
        FREEZING,
        ["parallel=ddp", "parallel.bucket_cap_mb=0.001", "parallel.gradient_as_bucket_view=true"],
    ),
    "ddp captured": (DECAY, ["parallel=ddp", CAPTURE, "parallel.bucket_cap_mb=0.004"]),
    "hybrid ddp captured": (
        [MUON, *DECAY],
        [*LAYOUTS["hybrid ddp 2x2"], CAPTURE, "parallel.gradient_as_bucket_view=true"],
    ),
    "fsdp captured": ([GPT, MUON, *FREEZING], ["parallel=fsdp", CAPTURE]),
    "ddp recompute": (FREEZING, ["parallel=ddp", RECOMPUTE]),
    "fsdp no reshard": (
        [GPT, *FREEZING],
        ["parallel=fsdp", "parallel.reshard_after_forward=false"],
    ),
    "fsdp recompute": ([GPT, *FREEZING], ["parallel=fsdp", RECOMPUTE]),
    "fsdp uneven shards": (
        [MUON, "data.batch_size=6", *DECAY],
        ["parallel=fsdp", "parallel.devices=3"],
    ),
    "fsdp frozen layers": (FIRST_STAGE_FROZEN, ["parallel=fsdp"]),
    "fsdp value clip": (VALUE_CLIP, ["parallel=fsdp"]),
    "zero value clip": (VALUE_CLIP, ["parallel=deepspeed_zero"]),
    "zero 3 recompute": (["model.decay=learned"], [*LAYOUTS["zero 3"], RECOMPUTE]),
    "zero uneven shards": (["data.batch_size=6"], [*LAYOUTS["zero 2"], "parallel.devices=3"]),
    "deepspeed_pipeline 4 stages": (
        DECAY,
        ["parallel=deepspeed_pipeline", "parallel.pipeline_stages=4", RECOMPUTE],
    ),
    "deepspeed_pipeline frozen stage": (FIRST_STAGE_FROZEN, ["parallel=deepspeed_pipeline"]),
    "gpipe 3 stages": (DECAY, ["parallel=gpipe", "parallel.pipeline_stages=3", RECOMPUTE]),
    "interleaved frozen span": (FIRST_STAGE_FROZEN, ["parallel=interleaved", RECOMPUTE]),
    "tensor sequence": (DECAY, ["parallel=tensor", SEQUENCE, RECOMPUTE]),
    "tensor cut heads": (
        ["model.n_head=1", MUON, "optimizer.per_head=false", *DECAY],
        [*LAYOUTS["tensor contiguous"], SEQUENCE],
    ),
    "hybrid sequence": (DECAY, ["parallel=hybrid", "parallel.partition=contiguous", SEQUENCE]),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_option_gives_the_one_process_result(lab, shared_lab, option):
    check(lab, shared_lab, *OPTIONS[option])
