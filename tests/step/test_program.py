import copy
import json

import pytest
import torch
from torch import nn

from dragon_exp import TrainingProgram, UsageError
from tests.support import DEVICES, FREEZING, assert_identical

pytestmark = pytest.mark.parametrize("device", DEVICES)


def loss(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def parts(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)).to(device)
    optimizer = torch.optim.AdamW(model[2:].parameters(), lr=0.05, capturable=device == "cuda")
    optimizer.add_param_group({"params": [model[0].weight]})
    return model, optimizer, [{"x": torch.randn(4, 3), "y": torch.randn(4, 1)} for _ in range(9)]


def test_replays_equal_a_plain_loop_through_a_schedule_and_a_thaw(device):
    model, optimizer, batches = parts(device)
    twin, twin_optimizer, _ = parts(device)
    program = TrainingProgram(model, optimizer, loss, batches[0])
    assert (program.last_loss, program.replay_count) == (None, 0)
    for step, batch in enumerate(batches):
        for each, own in ((model, optimizer), (twin, twin_optimizer)):
            each[0].weight.requires_grad_(step >= 4)
            own.param_groups[0]["lr"] = 0.05 / (step + 1)
        twin_optimizer.zero_grad()
        (expected := loss(twin, {k: x.to(device) for k, x in batch.items()})).backward()
        twin_optimizer.step()
        program.upload(batch)
        assert program.replay_and_wait() == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert program.replay_timed() > 0 and program.is_complete() and program.replay_count == 10
    assert program.diagnostics()["captured"] == (device == "cuda")


def test_reports_are_json_and_change_nothing(device):
    model, optimizer, batches = parts(device)
    program = TrainingProgram(model, optimizer, loss, batches[0])
    for _ in range(3):
        before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
        reports = [program.graph_report(), program.diagnostics(), program.compilation_report()]
        after = [model.state_dict(), optimizer.state_dict()["state"]]
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        program.replay()
    graph, diagnostics, compilation = json.loads(json.dumps(reports))
    tanh = next(node for node in graph["nodes"] if node["op"] == "aten.tanh.default")
    assert "batch_norm" in graph["nodes"][tanh["inputs"][0]]["op"] and tanh["shapes"] == [[4, 5]]
    assert any("tanh_backward" in node["op"] for node in graph["nodes"])
    assert diagnostics["mode"] == ("cuda_graph" if device == "cuda" else "eager")
    stages = [stage["name"] for stage in compilation["stages"]]
    assert stages == (["warm_up", "capture"] if device == "cuda" else [])


def test_another_shape_or_a_foreign_step_is_refused(device):
    model, optimizer, batches = parts(device)
    program = TrainingProgram(model, optimizer, loss, batches[0])
    with pytest.raises(ValueError, match=r"\[4, 3\].* not .*\[2, 3\]"):
        program.upload({key: x[:2] for key, x in batches[0].items()})
    program.replay()
    optimizer.step()
    with pytest.raises(RuntimeError, match="outside this program"):
        program.replay()
    program.reset()
    program.replay()
    assert program.replay_count == 1


@pytest.mark.parametrize(
    "experiment",
    [
        ["optimizer=bitnet", "model.decay=learned"],
        ["optimizer=muon", "memory=lean"],
        ["optimizer=sgd", "optimizer.momentum=0.9", "memory.recompute_every=2"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_a_captured_run_equals_the_plain_one_through_a_thaw_and_a_resume(lab, device, experiment):
    both = [*experiment, *FREEZING, "data.micro_batch_size=4", f"trainer.accelerator={device}"]
    plain = lab.train(*both, "trainer.capture=false", name="plain")
    lab.train(*both, "trainer.capture=true", "trainer.stop_at=6")
    captured = lab.train(*both, "trainer.capture=true")
    assert_identical(captured, plain)
    modes = [run.read("spec.json")["kernel"]["capture"] for run in (plain, captured)]
    assert modes == [None, "cuda_graph" if device == "cuda" else "eager"]


@pytest.mark.parametrize(
    "obstacle",
    [
        "parallel=deepspeed_zero",
        "trainer.precision=fp16",
        "callbacks.own._target_=tests.own_code.Counter",
    ],
)
def test_capture_is_refused_where_a_replay_would_differ(lab, device, obstacle):
    with pytest.raises(UsageError, match="cannot work"):
        lab.train(obstacle, "trainer.capture=true", f"trainer.accelerator={device}")
