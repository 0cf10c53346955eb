from dataclasses import replace

import pytest

from benchmarks import __main__ as command
from benchmarks import backends
from benchmarks.__main__ import layout_rows, rows
from benchmarks.baselines import Plain
from benchmarks.workloads import TRAINING
from tests.inference.export.support import require_webgpu


def test_the_benchmark_prints_a_row_for_the_trainer_and_its_baseline(lab, monkeypatch):
    tiny = replace(TRAINING["cpu"], n_embd=8, n_neurons=16, seq_len=8, windows=1)
    monkeypatch.setitem(TRAINING, "cpu", tiny)
    [line] = rows(["cpu"], Plain, [f"data.path={lab.text}", "logger.mode=disabled"])
    name, ours, theirs, ratio, _ = (cell.strip() for cell in line.strip("|").split("|"))
    measured = float(theirs.removesuffix(" ms")) / float(ours.removesuffix(" ms"))
    assert name == "cpu" and abs(measured - float(ratio[:-1])) < 0.01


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
