"""Plans against real steps, real ranks, and peaks measured on a GPU."""

import sys
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.data.build import build_dataset
from dragon_exp.hardware.memory import release_memory
from dragon_exp.launch.check_config import check_config
from dragon_exp.models.build import build_model
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.tasks.lm.task import LanguageModeling
from dragon_exp.tracing.saved_tensors import saved_tensors
from tests.support import Run, needs_gpu

MIB = 2**20
SMALL = ["model.n_layer=2", "model.n_embd=32", "model.n_neurons=512", "model.dropout=0"]
MEASURED = ["trainer.max_steps=2", "callbacks.own._target_=tests.measuring.SecondStep"]
PAPER = ["model=dragon_25m", "data.batch_size=32", "data.seq_len=512"]


@pytest.fixture
def plan(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(command, "plan")


def planned_and_run(plan, lab, *more):
    overrides = [*SMALL, *more, *MEASURED]
    report = plan(*lab.overrides(*overrides))
    assert not (lab.folder / "run").exists()
    return report, lab.train(*overrides)


def real_peak(run, rank=0):
    return run.summary["rank_bytes"][rank] + run.read(f"measured-{rank}.json")["rise"]


@pytest.mark.parametrize(
    "options",
    [
        "model.dropout=0.1 memory=lean data.micro_batch_size=2",
        "model.executor=dense optimizer=muon data.batch_size=1 data.seq_len=2",
        "model.executor=recurrent model.n_layer=1 data.seq_len=24",
        "model=gpt_tiny memory.recompute_every=1",
        "model=custom model._target_=tests.measuring.ReadsValuesAsItIsBuilt",
    ],
)
def test_the_peak_is_a_real_steps(plan, lab, options):
    report, run = planned_and_run(plan, lab, *options.split())
    [memory] = report["memory"]
    assert report["peak_bytes"] == pytest.approx(real_peak(run), rel=0.03)
    assert report["peak_bytes"] == sum(memory["at_peak"].values())
    assert report["parameters"] == run.read("spec.json")["model"]["parameters"]
    held = memory["most"]["weights"] + memory["most"]["optimizer"]
    assert held == pytest.approx(run.summary["rank_bytes"][0], abs=16)  # a Dragon's slopes


def test_a_stream_holds_each_rows_state_twice(plan, lab):
    more = ["task=lm_stream", "data.micro_batch_size=2", "model.n_layer=1"]
    report, run = planned_and_run(plan, lab, *more)
    state = 8 * 512 * 32 * 4
    assert report["state_layout"]["bytes_per_row"] * 8 == state
    assert report["memory"][0]["most"]["state"] == pytest.approx(2 * state, rel=0.01)
    assert report["peak_bytes"] == pytest.approx(real_peak(run) + state, rel=0.02)


def test_a_pipelines_stages_take_and_send_what_real_ranks_do(plan, lab):
    more = ["parallel=interleaved", "model.n_layer=4", "model.residual=block_attention"]
    report, run = planned_and_run(plan, lab, *more, "data.micro_batch_size=4")
    assert [stage["layers"] for stage in report["pipeline"]["stages"]] == [[[0], [2]], [[1], [3]]]
    for rank, (memory, sent) in enumerate(zip(report["memory"], report["sent_bytes"], strict=True)):
        given = run.read(f"measured-{rank}.json")["given"]
        assert memory["peak_bytes"] == pytest.approx(real_peak(run, rank), rel=0.05)
        assert (sent["send"], sent["all_reduce"]) == (given["gloo:send"], given["gloo:all_reduce"])


def test_sharded_ranks_send_what_real_ones_do(plan, lab):
    more = ["parallel=fsdp", "model.n_layer=1", "data.batch_size=48", "data.micro_batch_size=8"]
    report, run = planned_and_run(plan, lab, *more)
    given, [sent] = run.read("measured-0.json")["given"], report["sent_bytes"]
    # Of two ranks, each sends half of what a call is given.
    assert 2 * sent["all_gather"] == given["c10d::_allgather_base_"]
    assert 2 * sent["reduce_scatter"] == given["c10d::_reduce_scatter_base_"]
    assert report["peak_bytes"] == pytest.approx(real_peak(run), rel=0.2)  # gloo makes copies


def test_a_cluster_that_is_not_there(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster = ["parallel=hybrid", "parallel.devices=8", "parallel.num_nodes=8"]
    assert main(["plan", "model=dragon_800m", *cluster, "data.path=/only/there"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert f"{3 * 256 * 2**20 + 2 * 256 * 256:,} parameters" in words
    assert "32 data × 2 tensor × 1 stages" in words and "63 7 31 1 0" in words
    assert "optimizer 96.03 MiB" in words  # two moments of a 64th of the matrices
    assert "the plan is for data.batch_size=32" in words
    assert list(tmp_path.iterdir()) == []
    assert main(["plan", "model=dragon_800m", *cluster, "data.batch_size=16"]) == 2


def test_a_cpu_predicts_the_peak_that_an_h100_had(plan):
    report = plan(*PAPER, "trainer.accelerator=cuda", "trainer.precision=bf16")
    assert (report["executor"], report["layout"]["captured"]) == ("fused", True)
    assert report["peak_bytes"] / MIB == pytest.approx(22_514, rel=0.02)
    assert report["memory"][0]["reserved_bytes"] / MIB == pytest.approx(26_870, rel=0.1)


def test_offloaded_tensors_are_the_hosts(plan, lab):
    more = [*SMALL, "trainer.accelerator=cuda", "parallel=fsdp", "parallel.devices=2"]
    [memory] = plan(*lab.overrides(*more, "memory.offload=parameters"))["memory"]
    half = 4 * (3 * 32 * 512 + 2 * 32 * 256) // 2
    assert memory["most"]["optimizer"] == 0
    assert 4 * half <= memory["host_bytes"] < 7 * half  # weights, gradients and two moments


def test_the_overrides_named_fit_and_cheaper_ones_do_not(plan, lab):
    more = ["model.n_layer=3", "data.batch_size=2", "data.micro_batch_size=2", "data.seq_len=64"]
    budget = plan(*lab.overrides(*SMALL, *more, "memory.budget_mb=2.3"))["budget"]
    assert not budget["fits"] and budget["with_overrides"]["fits"]
    assert budget["overrides"] == ["memory.lean=true", "data.micro_batch_size=1"]
    peaks = [
        real_peak(lab.train(*SMALL, *more, *MEASURED, *overrides, name=str(index))) / MIB
        for index, overrides in enumerate([budget["overrides"], *zip(budget["overrides"])])
    ]
    assert peaks[0] < 2.3 < min(peaks[1:])


def test_the_timeline_shows_each_turn(plan, lab):
    more = ["groups.embed.freeze_until=7", "groups.embed.lr_scale=2", "schedule=constant"]
    report = plan(*lab.overrides(*SMALL, *more, "model.n_layer=1"))
    rows = {row["step"]: row for row in report["schedule"]}
    assert report["memory"][0]["most"]["optimizer"] == 8 * report["parameters"] + 5 * 4  # thawed
    assert [rows[step]["lr"] for step in (0, 1, 11)] == [5e-3, 1e-2, 1e-2]
    assert (rows[5]["frozen"], rows[7]["frozen"]) == (["embed"], [])
    assert rows[7]["trainable_parameters"] - rows[5]["trainable_parameters"] == 256 * 32
    assert rows[7]["group_lr"] == {"embed": 2e-2}


def test_a_step_that_reads_values_gets_a_lower_bound_and_says_so(plan, lab):
    report = plan(*lab.overrides("model=custom", "model._target_=tests.measuring.Branches"))
    assert not report["traced"] and "measuring.py" in report["notes"][0]
    assert report["peak_bytes"] == pytest.approx(16 * 256 * 256, rel=0.01)


def test_the_inventory_is_what_autograd_saves(lab):
    config = check_config(dragon_exp.compose(lab.overrides(*SMALL)))
    dataset, layout = build_dataset(config), resolve_layout(config, Machine())
    model, batch, saved = build_model(config.model, 256, 0), dataset.batch(0, range(8)), {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = LanguageModeling().loss(model, batch)
    for x in (*model.parameters(), *batch.values()):
        saved.pop(x.untyped_storage().data_ptr(), None)
    del loss
    config.memory.lean = True
    inventory, inputs = saved_tensors(config, layout, dataset), 2 * 8 * 16 * 32 * 4
    total = sum(entry["bytes"] for entry in inventory) - inputs  # which only lean layers keep
    assert total == pytest.approx(sum(saved.values()), abs=64)
    neurons = [entry for entry in inventory if entry["bytes"] == 2 * 8 * 16 * 512 * 4]
    assert {(each["name"].split(".")[1], each["fate"]) for each in neurons} == {
        (name, "recomputed") for name in "xqg"
    }


def test_block_attentions_flops_are_torchs_count():
    def counted(residual):
        config = DragonConfig(n_layer=4, n_embd=8, n_neurons=8, executor="dense", residual=residual)
        with FlopCounterMode(display=False) as counter:
            build_model(config, 4, 0)(torch.zeros(1, 1, dtype=torch.long)).sum().backward()
        return counter.get_total_flops() - config.flops_per_token(4, 1)

    assert counted("block_attention") == pytest.approx(counted("plain"), abs=4 * 8 * 8)


@needs_gpu
@pytest.mark.parametrize("model", ["dragon_25m", "gpt_25m"])
def test_the_peak_is_a_gpus(plan, lab, model):
    overrides = [f"model={model}", "data.seq_len=256", "data.batch_size=16", "trainer.max_steps=3"]
    overrides += [f"data.path={lab.text}", "logger=none", "callbacks=none", "trainer.log_every=1"]
    before = release_memory("cuda").allocated_mb
    planned = plan(*overrides)["peak_bytes"] / MIB
    run = Run(dragon_exp.train(dragon_exp.compose([*overrides, f"run.root={lab.folder}"])).dir)
    assert planned == pytest.approx(run.rows[-1]["perf/peak_memory_mb"] - before, rel=0.1)


def test_a_missing_deepspeed_stops_a_launch_but_not_a_plan(plan, lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    zero = [*SMALL, "model.n_layer=1", "parallel=deepspeed_zero"]
    assert plan(*lab.overrides(*zero))["traced"]
    with pytest.raises(dragon_exp.UsageError, match="DeepSpeed, which is not installed"):
        lab.train(*zero)
    assert not (lab.folder / "run").exists()
