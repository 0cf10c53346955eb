import subprocess
import sys

import torch

from dragon_exp.launch.lean_imports import bytecode_advice

PROGRAM = """
import sys
from dragon_exp.launch.lean_imports import skip_unused_metrics

skip_unused_metrics()
import lightning, torch, torchmetrics

assert "torchmetrics.functional" not in sys.modules
base, metric = torchmetrics.Metric, torchmetrics.MeanSquaredError()
assert isinstance(metric, base) and metric(torch.ones(2), torch.zeros(2)) == 1
"""


def test_lightning_imports_no_metric_until_one_is_named():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_advice_is_given_only_without_bytecode(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.__spec__, "cached", tmp_path / "torch.pyc")
    assert "PYTHONPYCACHEPREFIX" in bytecode_advice()
    (tmp_path / "torch.pyc").touch()
    assert bytecode_advice() is None
