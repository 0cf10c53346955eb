"""Every layout on real NCCL ranks gives the result of one process on the CPU."""

import pytest

import dragon_exp
from tests.parallel.nodes import train_on_nodes
from tests.parallel.test_matrix import ALWAYS_FROZEN, GPT, LAYOUTS, MUON, SEQUENCE
from tests.support import FREEZING, ROOT, Run, assert_identical, assert_same_result, needs_gpu

pytestmark = needs_gpu
CUDA, FP32 = "trainer.accelerator=cuda", "trainer.precision=fp32"
ON_GPU = [CUDA, FP32, "data.micro_batch_size=2"]
THAWING = [MUON, "model.decay=learned", *FREEZING]
STREAM = ["task=lm_stream", "task.stretch=5", "task.chunk=8", "model.decay=learned"]
SHARDED = ["checkpoint.format=sharded", "checkpoint.async_write=true"]
NCCL_LAYOUTS = {name: layout for name, layout in LAYOUTS.items() if name != "single"}
NCCL_LAYOUTS["tensor contiguous"] = [*LAYOUTS["tensor contiguous"], SEQUENCE]
NCCL_LAYOUTS["hsdp 2x2"] = ["parallel=hsdp", "parallel.shard_size=2"]


def kernel(run):
    return run.read("spec.json")["kernel"]


@pytest.mark.parametrize("name", NCCL_LAYOUTS)
def test_layout_gives_the_one_process_result(lab, shared_lab, name):
    """The run `moved` starts under fsdp, goes on under the layout, and ends under ddp."""
    layout = [*ON_GPU, *NCCL_LAYOUTS[name]]
    is_zero, is_pipeline = name.startswith("zero"), "pipe" in name or "interleaved" in name
    moved = [*STREAM, *ALWAYS_FROZEN] if is_zero else THAWING
    legs = [["parallel=fsdp", "trainer.stop_at=2", *SHARDED], [*layout, "trainer.stop_at=9"]]
    jobs = [lab.overrides(*ON_GPU, *moved, *leg, name="moved") for leg in [*legs, ["parallel=ddp"]]]
    others = {}
    if not name.startswith(("zero", "deepspeed")):  # DeepSpeed starts once in a process
        others |= {} if name.startswith(("tensor", "hybrid")) else {"gpt": [GPT, MUON, *FREEZING]}
        others |= {} if is_pipeline else {"stream": STREAM}
    jobs += [lab.overrides(*more, *layout, *SHARDED, name=key) for key, more in others.items()]
    train_on_nodes(lab.folder, 4 if "2x2" in name else 2, jobs)
    for key, experiment in {"moved": moved, **others}.items():
        run = Run(lab.folder / key)
        assert_same_result(run, shared_lab.reference(*experiment), muon=MUON in experiment)
        assert kernel(run)["capture"] == (None if is_pipeline and key == "gpt" else "cuda_graph")


@pytest.mark.parametrize("layout", ["parallel=ddp", "parallel=fsdp"])
def test_capture_changes_no_bit_and_works_with_the_other_options(lab, shared_lab, layout):
    buckets = ["parallel.bucket_cap_mb=0.001", "parallel.gradient_as_bucket_view=true"]
    jobs = {
        "captured": [CUDA, "data.micro_batch_size=2"],
        "plain": [CUDA, "data.micro_batch_size=2", "trainer.capture=false"],
        "probed": [CUDA, FP32, "data.micro_batch_size=auto", *buckets * ("ddp" in layout)],
        "compiled": [*ON_GPU, "trainer.compile=true", "memory=lean"],
    }
    train_on_nodes(lab.folder, 2, [lab.overrides(layout, *jobs[key], name=key) for key in jobs])
    captured, plain, *others = (Run(lab.folder / key) for key in jobs)
    assert (kernel(captured)["capture"], kernel(plain)["capture"]) == ("cuda_graph", None)
    assert_identical(captured, plain)
    for run in others:
        assert_same_result(run, shared_lab.reference())


def test_fsdp_trains_the_default_run_on_real_text_fused_and_captured(lab):
    brief = [FP32, "trainer.max_steps=40", "trainer.log_every=1", "trainer.val_every=20"]
    brief += ["logger=none", f"run.root={lab.folder}", f"data.path={ROOT}/docs/*.md"]
    train_on_nodes(lab.folder, 2, [[*brief, "parallel=fsdp", "run.name=ranks"]])
    run = Run(lab.folder / "ranks")
    assert (kernel(run)["executor"], kernel(run)["capture"]) == ("fused", "cuda_graph")
    assert_same_result(run, Run(dragon_exp.train(dragon_exp.compose(brief)).dir))
