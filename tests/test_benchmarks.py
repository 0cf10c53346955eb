from dataclasses import replace

import pytest

from benchmarks import __main__ as command
from benchmarks import backends, timing
from benchmarks.__main__ import layout_rows, rows
from benchmarks.baselines import Plain
from benchmarks.workloads import TRAINING
from dragon_exp.training.module import Experiment
from tests.inference.export.support import require_webgpu


@pytest.mark.parametrize("work", ["cpu", "gpt", "vocabulary"])
def test_the_benchmark_prints_a_row_for_the_trainer_and_its_baseline(lab, monkeypatch, work):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_neurons": 16, "batch_size": 2, "seq_len": 8}
    tiny = replace(TRAINING[work], **sizes, windows=1, window=2, device="cpu")
    monkeypatch.setitem(TRAINING, work, tiny)
    monkeypatch.setattr(command, "ON_BYTES", replace(tiny, vocab_size=256))
    monkeypatch.setattr(timing, "product_rate", lambda _: 1e5)
    text = [f"data.path={lab.text}"] * (work == "cpu")
    [line] = rows([work], Plain, [*text, "logger.mode=disabled"])
    name, ours, theirs, ratio, floor, _ = (cell.strip() for cell in line.strip("|").split("|"))
    measured = float(theirs.removesuffix(" ms")) / float(ours.removesuffix(" ms"))
    assert name.startswith(work) and measured == pytest.approx(float(ratio[:-1]), 0.01, 0.01)
    assert float(floor[:-1]) > 0


@pytest.mark.parametrize("window", [1, 3])
def test_the_timed_steps_leave_out_the_capture_and_the_last_validation(lab, monkeypatch, window):
    """On this clock a step takes 1. A validation takes 100, as does each of the first two steps."""
    costs, take_step, validate = [], Experiment.training_step, Experiment.finish_validation

    def training_step(module, batches):
        costs.append(100 if module.step < 2 else 1)
        return take_step(module, batches)

    def finish_validation(module):
        costs.append(100)
        validate(module)

    monkeypatch.setattr(Experiment, "training_step", training_step)
    monkeypatch.setattr(Experiment, "finish_validation", finish_validation)
    monkeypatch.setattr(timing, "_now", lambda _: sum(costs))
    tiny = replace(TRAINING["cpu"], n_embd=8, n_neurons=16, seq_len=8, windows=2, window=window)
    assert timing.time_trainer(tiny, [f"data.path={lab.text}", "logger.mode=disabled"]).seconds == 1


def test_the_benchmark_prints_each_layout_beside_one_process(lab, monkeypatch):
    tiny = replace(TRAINING["cpu"], n_embd=8, n_neurons=16, seq_len=8, windows=1)
    monkeypatch.setattr(command, "LAYOUTS", [tiny, replace(tiny, layout="ddp", capture="true")])
    _, *lines = layout_rows([f"data.path={lab.text}", "logger.mode=disabled"])
    single, ddp = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert (single[:2], ddp[:2]) == (["single", "no"], ["ddp", "yes"])
    measured = float(ddp[2].removesuffix(" ms")) / float(single[2].removesuffix(" ms"))
    assert abs(measured - float(ddp[3])) < 0.02


@pytest.mark.slow
def test_the_benchmark_of_back_ends_checks_and_times_each(monkeypatch, capsys):
    require_webgpu()
    monkeypatch.setattr("sys.argv", ["backends", "model.n_layer=1", "--tokens", "2"])
    backends.main()
    assert capsys.readouterr().out.count("the greedy text is the same") == 3
