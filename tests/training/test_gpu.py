"""What one GPU can show of the layouts and the fast path."""

import pytest

from tests.support import FREEZING, assert_identical, assert_same_result, needs_gpu

pytestmark = needs_gpu
CUDA, FP32, ONE = "trainer.accelerator=cuda", "trainer.precision=fp32", "parallel.devices=1"


def test_the_default_is_fused_captured_bf16_and_resumes_exactly(lab):
    whole = lab.train(CUDA, "callbacks=default", name="whole")
    chosen = {"executor": "fused", "precision": "bf16", "capture": "cuda_graph"}
    assert chosen.items() <= whole.read("spec.json")["kernel"].items()
    assert {"perf/peak_memory_mb", "perf/reserved_memory_mb"} <= whole.rows[-1].keys()
    assert (whole.path / "samples.jsonl").exists()
    lab.train(CUDA, "trainer.stop_at=5", "checkpoint.async_write=true")
    assert_identical(lab.train(CUDA), whole)


# Rows long enough that several blocks of threads add to one gradient.
LONG = ["data.seq_len=256", "data.batch_size=64", "data.val_fraction=0.2", "model.n_embd=128"]


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["model=gpt_tiny"],
        ["model=gpt_tiny", FP32],
        ["model=gpt_tiny", "trainer.compile=true"],
        ["model=gpt_tiny", "parallel=fsdp", ONE, "memory.recompute_every=1"],
    ],
    ids=str,
)
def test_long_rows_repeat_bit_for_bit(lab, more):
    long = [CUDA, *LONG, f"data.path={lab.text}", *more]
    lab.train(*long, "trainer.stop_at=5")
    assert_identical(lab.train(*long), lab.train(*long, name="whole"))


@pytest.mark.parametrize(
    "more", [[], ["model=gpt_tiny"], ["trainer.compile=true", *FREEZING]], ids=str
)
def test_the_gpu_gives_the_cpus_result(lab, shared_lab, more):
    experiment = [each for each in more if "compile" not in each]
    assert_same_result(lab.train(CUDA, FP32, *more), shared_lab.reference(*experiment))


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tensor"])
def test_compiled_fused_ranks(lab, shared_lab, layout):
    ranks = [f"parallel={layout}", "parallel.devices=2", "parallel.backend=gloo"]
    assert_same_result(
        lab.train(CUDA, FP32, *ranks, "trainer.compile=true"), shared_lab.reference()
    )


@pytest.mark.parametrize("capture", ["true", "false"])
def test_steps_that_do_not_log_never_wait_for_the_device(lab, capture):
    watch = "callbacks.watch._target_=tests.own_code.ForbidWaiting"
    quiet = ["trainer.log_every=100", "trainer.val_every=0", f"trainer.capture={capture}"]
    assert lab.train(CUDA, watch, "optimizer=muon", *quiet).summary["status"] == "finished"


def test_fp16_stays_close(lab, shared_lab):
    losses = lab.train(CUDA, "trainer.precision=fp16").series("train/loss")
    assert losses == pytest.approx(shared_lab.reference().series("train/loss"), rel=0.02)


ZERO = [["parallel=deepspeed_zero", f"parallel.zero_stage={stage}"] for stage in (1, 2, 3)]
OTHERS = [[f"parallel={name}"] for name in ("ddp", "fsdp", "hsdp", "tensor", "hybrid")]


@pytest.mark.parametrize("layout", OTHERS + ZERO, ids=" ".join)
def test_one_rank_on_nccl_in_bf16(lab, shared_lab, layout):
    lab.train(CUDA, ONE, *layout, "trainer.stop_at=6", "checkpoint.format=sharded")
    losses = lab.train(CUDA).series("train/loss")
    assert losses == pytest.approx(shared_lab.reference(CUDA).series("train/loss"), rel=0.01)


@pytest.mark.parametrize(
    "layout",
    [
        ["parallel=ddp"],
        ["parallel=fsdp"],
        ["parallel=tensor"],
        ["parallel=tensor", "parallel.partition=contiguous", "parallel.sequence_parallel=true"],
        ["parallel=hybrid", "parallel.devices=4"],
        ZERO[1],
    ],
    ids=" ".join,
)
def test_ranks_that_share_the_gpu_on_gloo(lab, shared_lab, layout):
    experiment = [] if "zero" in layout[0] else ["optimizer=muon", *FREEZING]
    run = lab.train(CUDA, FP32, "parallel.devices=2", "parallel.backend=gloo", *layout, *experiment)
    assert_same_result(run, shared_lab.reference(*experiment), muon=bool(experiment))
