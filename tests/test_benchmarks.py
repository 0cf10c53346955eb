from dataclasses import replace

from benchmarks.__main__ import rows
from benchmarks.baselines import Plain
from benchmarks.workloads import TRAINING


def test_the_benchmark_prints_a_row_for_the_trainer_and_its_baseline(lab, monkeypatch):
    tiny = replace(TRAINING["cpu"], n_embd=8, n_neurons=16, seq_len=8, windows=1)
    monkeypatch.setitem(TRAINING, "cpu", tiny)
    [line] = rows(["cpu"], Plain, [f"data.path={lab.text}", "logger.mode=disabled"])
    name, ours, theirs, ratio, _ = (cell.strip() for cell in line.strip("|").split("|"))
    measured = float(theirs.removesuffix(" ms")) / float(ours.removesuffix(" ms"))
    assert name == "cpu" and abs(measured - float(ratio[:-1])) < 0.01
