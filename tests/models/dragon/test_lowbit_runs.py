"""Low-bit runs from end to end: layouts, resuming, the spec, and packed exports."""

import json

import pytest
import torch
from safetensors import safe_open

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.inference.evaluation.loss import evaluate
from dragon_exp.inference.export import export
from dragon_exp.models.dragon.lowbit.config import MATRICES
from dragon_exp.runs.stored import find_stored
from tests.support import DEVICES, assert_identical, assert_same_result, needs_gpu

TERNARY = ["model.quant.weights=ternary"]
EVERYTHING = [*TERNARY, "model.quant.activations=int8", "model.quant.saved=int8"]
# Sooner or later a last bit changes an activation's code, and that error grows. Hence few steps.
EVERYTHING += ["trainer.max_steps=3", "schedule.total_steps=12"]
MIXED = [*EVERYTHING, "model.quant.scale=head", "model.quant.encoder_v=binary"]
MIXED += ["model.quant.decoder=int4"]
CHECK = "callbacks.scales._target_=tests.same_scales.SameScales"
CUT_HEADS = ["parallel=tensor", "parallel.partition=contiguous"]
LAYOUTS = {
    "whole heads": (TERNARY, ["parallel=tensor", "parallel.sequence_parallel=true", CHECK]),
    "whole heads, mixed": (MIXED, ["parallel=tensor", "memory=lean", CHECK]),
    "cut heads, mixed": (MIXED, [*CUT_HEADS, "memory.recompute_every=1", CHECK]),
    "fsdp": (MIXED, ["parallel=fsdp"]),
    "gpipe": (MIXED, ["parallel=gpipe"]),
    "captured dense": (MIXED, ["trainer.capture=true", "model.executor=dense"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_one_process_result(lab, shared_lab, layout):
    experiment, execution = LAYOUTS[layout]
    run = lab.train(*experiment, "data.micro_batch_size=2", *execution)
    assert_same_result(run, shared_lab.reference(*experiment))
    assert (
        CHECK not in execution or run.series("own/checked").keys() == run.series("train/lr").keys()
    )


def test_resuming_is_exact(lab, shared_lab):
    lab.train(*MIXED, "trainer.stop_at=1")
    assert_identical(lab.train(*MIXED), shared_lab.reference(*MIXED))
    with pytest.raises(UsageError, match=r"model\.quant\.saved"):
        lab.train(*MIXED, "model.quant.saved=none")


@needs_gpu
def test_a_captured_step_on_a_gpu_is_the_eager_one(lab):
    on_gpu = [*MIXED, "trainer.accelerator=cuda", "trainer.max_steps=8"]
    captured = lab.train(*on_gpu, "trainer.capture=true", name="captured")
    assert captured.read("spec.json")["kernel"]["capture"] == "cuda_graph"
    assert_same_result(captured, lab.train(*on_gpu, "trainer.capture=false"))


def exported(run, file, kind="safetensors"):
    export(find_stored(run.path), file, kind, False)
    return file


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("experiment", [EVERYTHING, MIXED], ids=["ternary", "mixed"])
def test_a_packed_export_is_the_trained_model(shared_lab, tmp_path, experiment, device):
    run = shared_lab.reference(*experiment)
    sources = run.path, exported(run, tmp_path / "packed")
    trained, packed = (evaluate(find_stored(source), device)["val/loss"] for source in sources)
    assert packed == trained == pytest.approx(run.series("val/loss")[3], rel=1e-4)
    trained, packed = (dragon_exp.load(source, device=device) for source in sources)
    tokens = torch.arange(32, device=device).view(2, 16)
    assert torch.equal(packed.model(tokens), trained.model(tokens))
    assert packed.generate("the", 12) == trained.generate("the", 12)


def test_ternary_matrices_are_over_15_times_smaller_as_the_spec_says(shared_lab, tmp_path):
    run = shared_lab.reference(*EVERYTHING)
    with safe_open(exported(run, tmp_path / "packed"), "pt") as file:
        assert json.loads(file.metadata()["dragon_exp"])["export_format"] == 2
        sizes = {name: file.get_tensor(name).nbytes for name in list(file.keys())}
    spec = run.read("spec.json")["lowbit"]
    assert spec["packed_bytes"] == sum(sizes.values())
    matrices = sum(size for name, size in sizes.items() if name.startswith(MATRICES))
    assert sum(run.tensors()[name].nbytes for name in MATRICES) / matrices > 15
    assert spec["master_bytes"] == sum(x.nbytes for x in run.tensors().values())
    assert spec["state_bytes_per_row"] == 4 * 64 * 16 * 4
    codes = [entry for entry in spec["inventory"] if entry["dtype"] == "uint8"]
    assert sum(entry["bytes"] for entry in codes) == 2 * 4 * 8 * 16 * 64 < spec["saved_bytes"]


@pytest.mark.parametrize("change", [[], ["model.quant.weights=none"]], ids=["ternary", "fp32"])
def test_a_run_starts_from_a_packed_export_where_the_source_ended(lab, shared_lab, change):
    source = shared_lab.reference(*TERNARY)
    file = exported(source, lab.folder / "packed")
    run = lab.train(f"run.init_from={file}", "optimizer.lr=0", "trainer.max_steps=1", *change)
    assert run.series("val/loss")[1] == source.series("val/loss")[12]
    assert run.read("spec.json")["model"]["quant"]["weights"] == ("none" if change else "ternary")


def test_the_authors_format_has_the_quantized_values(lab, shared_lab):
    source = shared_lab.reference(*TERNARY)
    weights = torch.load(exported(source, lab.folder / "theirs.pt", "bdh"))
    scale = source.tensors()["decoder"].abs().mean().item()
    assert weights["decoder"].unique().tolist() == pytest.approx([-scale, 0, scale])
    with pytest.raises(UsageError, match=r"model\.quant\.activations=int8"):
        exported(shared_lab.reference(*EVERYTHING), lab.folder / "refused.pt", "bdh")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.quant.weights=tenary"], "Did you mean ternary"),
        (["model.quant.wieghts=int8"], "model.quant.weights"),
        (["model.quant.weights=int8", "model.quant.scale=head"], "ternary or binary"),
        ([*TERNARY, *(f"model.quant.{name}=int8" for name in MATRICES)], "has no effect"),
        (["model.quant.state=int8"], "task=lm_stream"),
        (["model=gpt_tiny", *TERNARY], "only to dragon"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        dragon_exp.compose(overrides)
