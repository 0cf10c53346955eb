"""Tab completion and --info."""

import logging
import shlex
import shutil
import subprocess
import sys

import pytest

from dragon_exp.cli import main
from tests.support import ROOT

OWN = f"--config-dir {shlex.quote(str(ROOT / 'examples' / 'image_classifier'))}"


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("dragon-exp gen", "generate"),
        ("python -m dragon_exp opt", "optimizer. optimizer="),
        (
            "dragon-exp plan parallel=d",
            "parallel=ddp parallel=deepspeed_pipeline parallel=deepspeed_zero",
        ),
        ("dragon-exp -m optimizer=muon,s", "optimizer=muon,sgd"),
        ("dragon-exp optimizer.mom", ""),
        ("dragon-exp -m optimizer=sgd,adamw seed=0,1 optimizer.mom", "optimizer.momentum="),
        ("dragon-exp ++trainer.max_st", "++trainer.max_steps="),
        ("dragon-exp trainer.precision=b", "trainer.precision=bf16"),
        (
            "dragon-exp trainer.compile=",
            "trainer.compile=auto trainer.compile=false trainer.compile=true",
        ),
        ("dragon-exp memory.lean=", "memory.lean=false memory.lean=true"),
        (f"dragon-exp {OWN} experiment=shap", "experiment=shapes"),
        (f"dragon-exp {OWN} experiment=shapes model.w", "model.width="),
        ("dragon-exp generate outputs/latest --tem", "--temperature"),
        ("dragon-exp --mul", "--multirun"),
        # The shell then offers files.
        ("dragon-exp data.path=", ""),
        ("dragon-exp eval ", ""),
        ("dragon-exp --config-dir ", ""),
        ("dragon-exp model=nowhere opt", ""),
        ("dragon-exp --help opt", ""),
        ("dragon-exp 'run.name=a opt", ""),
    ],
)
def test_completion(monkeypatch, capsys, line, wanted):
    monkeypatch.setenv("COMP_LINE", line)
    assert main(["-sc", "query=bash"]) == 0
    assert capsys.readouterr() == (wanted + "\n", "")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_gets_the_part_after_the_equals_sign(capsys):
    assert main(["-sc", "install=bash"]) == 0
    script = f"""{capsys.readouterr().out}
        dragon-exp() {{ {shlex.quote(sys.executable)} -m dragon_exp "$@"; }}
        COMP_WORDS=(dragon-exp) COMP_LINE='dragon-exp parallel=fs seed=1' COMP_POINT=22
        COMP_WORDBREAKS=' ='
        _dragon_exp; printf '[%s]' "${{COMPREPLY[@]}}"
    """
    assert main(["-sc", "uninstall=bash"]) == 0
    script += capsys.readouterr().out + "complete -p"
    printed = subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (printed.stdout, printed.stderr) == ("[fsdp ]", "")


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("optimizer=muon --info defaults", "optimizer/base_muon"),
        ("optimizer=muon --info defaults-tree", "optimizer: muon"),
        ("--info config seed=7", "seed: 7"),
        (f"--info searchpath {OWN}", "image_classifier"),
        ("--info seed=7", "Installed Hydra Plugins"),
    ],
)
def test_info_prints_hydras_report_and_trains_nothing(tmp_path, monkeypatch, capsys, words, wanted):
    monkeypatch.chdir(tmp_path)
    root = logging.getLogger()
    before = root.level, list(root.handlers)
    assert main(shlex.split(words)) == 0
    assert wanted in capsys.readouterr().out
    assert (root.level, root.handlers) == before and not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["--info nothing", "--info -m", "--info all model=nowhere"])
def test_info_refuses_bad_input(capsys, words):
    assert main(words.split()) == 2
    assert not capsys.readouterr().out
