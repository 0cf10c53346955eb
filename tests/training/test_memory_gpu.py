"""What only a GPU can show of offload and of the budget."""

import pytest
import torch

from dragon_exp import RunError
from tests.support import FREEZING, assert_identical, assert_same_result, needs_gpu

pytestmark = needs_gpu
CUDA, FP32, ONE = "trainer.accelerator=cuda", "trainer.precision=fp32", "parallel.devices=1"
DENSE, ZERO = "model.executor=dense", "parallel=deepspeed_zero"
BRIEF = ["trainer.max_steps=3", "data.val_max_tokens=16", "trainer.capture=false"]
# Weights outweigh activations in the first, and activations weights in the second.
WIDE = ["model=gpt_tiny", "model.n_embd=512", "model.n_neurons=2048", "model.n_layer=8"]
LONG = ["model.n_neurons=8192", "model.n_layer=8", "data.seq_len=128", DENSE]
SCALAR = ["model.residual=block_attention"]  # whose gate FSDP leaves on the GPU


def peak(run):
    return max(run.series("perf/peak_memory_mb").values())


@pytest.mark.parametrize(
    ("experiment", "execution"),
    [
        (["optimizer=muon", *SCALAR, *FREEZING], ["parallel=fsdp", ONE]),
        (["optimizer=muon"], ["parallel=hybrid", "parallel.devices=2", "parallel.backend=gloo"]),
        ([], [ZERO, ONE]),
        ([], [ZERO, ONE, "parallel.zero_stage=3"]),
    ],
    ids=["fsdp", "hybrid", "zero 2", "zero 3"],
)
def test_offload_resumes_and_gives_the_cpus_result(lab, shared_lab, experiment, execution):
    more = [CUDA, FP32, DENSE, *experiment, *execution, "memory.offload=all"]
    lab.train(*more, "data.micro_batch_size=2", "trainer.stop_at=6", "checkpoint.format=sharded")
    run = lab.train(*more, "data.micro_batch_size=auto")
    assert_same_result(run, shared_lab.reference(*experiment), muon=bool(experiment))


@pytest.mark.parametrize(
    ("model", "part"),
    [
        (LONG, "activations"),
        ([*WIDE, "parallel=fsdp", ONE], "parameters"),
        ([*WIDE, ZERO, ONE], "optimizer"),
    ],
    ids=["activations", "parameters", "optimizer"],
)
def test_offload_lowers_the_peak(lab, model, part):
    plain = lab.train(CUDA, FP32, *BRIEF, *model, name="plain")
    run = lab.train(CUDA, FP32, *BRIEF, *model, f"memory.offload={part}")
    assert peak(run) < 0.8 * peak(plain)
    assert_same_result(run, plain)


def test_a_captured_run_stays_within_its_budget_and_lifts_the_cap(lab):
    long = [*LONG, *FREEZING]  # each freeze and thaw records the step again
    free = lab.train(CUDA, *long, name="free")
    budget = round(peak(free) * 0.6)
    run = lab.train(CUDA, *long, f"memory.budget_mb={budget}")
    spec = run.read("spec.json")
    size = spec["layout"]["micro_batch_size"]
    assert size < 8 and spec["kernel"]["capture"] == "cuda_graph"
    assert peak(run) <= max(run.series("perf/reserved_memory_mb").values()) <= budget
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert_identical(run, lab.train(CUDA, *long, f"data.micro_batch_size={size}", name="fixed"))
    with pytest.raises(RunError, match=r"does not fit in memory\.budget_mb"):
        lab.train(CUDA, *LONG, f"memory.budget_mb={budget}", "data.micro_batch_size=8", name="over")
