"""Paths that cannot be looked up, text that is not UTF-8, full disks and limits."""

import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.launch.local_ranks import start_fork_server
from dragon_exp.runs.console import log, logging_to
from dragon_exp.tasks.lm.generation import Sampling
from tests.support import ROOT, assert_identical

KEYS = ["data.path", "data.val_path", "data.cache_dir", "data.tokenizer", "run.init_from"]
PLACES = [
    *(f"{key}={{path}}" for key in (*KEYS, "run.root", "run.dir", "data.dataset")),
    "prepare data.path={path}",
    "plan data.path={path}",
    "-m seed=0,1 run.root={path}",
    "-m seed=0,1 run.init_from={path}",
    *(f"{flag} {{path}}" for flag in ("-cp", "-cn", "-cd", "eval", "generate", "compare")),
    "bundle {path}",
    "eval {run} --data {path}",
    "eval {run} data.path={path}",
    "eval {run} --by-position --beside {path}",
    "eval {run} --by-position --plot {path}.png",
    "export {run} --out {path}",
    "compare {run} --html {path}",
]


def one_line(capsys):
    [line] = capsys.readouterr().err.splitlines()
    assert len(line) < 600
    return line


@pytest.mark.parametrize("place", PLACES)
def test_a_path_that_cannot_be_looked_up(lab, shared_lab, place, capsys, monkeypatch):
    run = shared_lab.reference().path
    monkeypatch.chdir(lab.folder)
    (lab.folder / "loop").symlink_to("loop")
    for path in ("~nouser/x", "x" * 300, "loop/x"):
        capsys.readouterr()
        assert main([word.format(run=run, path=path) for word in place.split()]) == 2
        assert re.search(f"{path[:9]}|too long", one_line(capsys))
    assert [each.name for each in lab.folder.iterdir()] == ["loop"]


def test_the_api_refuses_such_paths():
    with pytest.raises(UsageError, match="unknown user"):
        dragon_exp.load("~nouser/x")
    with pytest.raises(UsageError, match="unknown user"):
        dragon_exp.compose(config_dir="~nouser/x")


def test_text_that_is_not_utf8(lab, shared_lab, capsys):
    text, run = b"caf\xe9".decode(errors="surrogateescape"), shared_lab.reference().path
    capsys.readouterr()
    for words in (
        ["generate", str(run), "--prompt", text],
        lab.overrides("callbacks=default", f"callbacks.samples.prompt={text}"),
        lab.overrides(f"data.separator={text}"),
    ):
        assert main(words) == 2
        assert "UTF-8" in one_line(capsys)
    trained = dragon_exp.load(run)
    for call in (trained.generate, trained.tokenizer.encode):
        with pytest.raises(UsageError, match="not UTF-8 at character 4"):
            call(text)


@contextmanager
def full_disk(room):
    """No file may grow past `room` bytes."""
    resource = pytest.importorskip("resource")
    start_fork_server()  # or it would inherit the limit, and pass it to later tests' ranks
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    # An import would leave its .pyc file cut short, for every later process.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        sys.dont_write_bytecode = writes_none


def test_a_full_disk_at_the_start_loses_nothing(lab, shared_lab, capsys):
    reference = shared_lab.reference()
    for stop in (5, "null"):  # a new run, and then one that continues
        capsys.readouterr()
        with full_disk(100):
            code = main(lab.overrides())
        assert code == 2 and "Make room" in one_line(capsys)
        run = lab.train(f"trainer.stop_at={stop}")
    assert_identical(run, reference)


@pytest.mark.parametrize(
    "words",
    [
        "export {run} --out out --format bdh",
        "export {run} --out out",
        "eval {run} --by-position --windows 2 --plot out.svg",
        "compare {run} --csv out",
        "prepare data.cache_dir=cache {overrides}",
        "-m seed=0,1 {overrides}",
        "bundle pretrain_finetune {overrides}",
    ],
)
def test_a_full_disk_in_other_commands(lab, shared_lab, words, capsys, monkeypatch):
    run = shared_lab.reference().path
    monkeypatch.chdir(lab.folder)
    given = [each.format(run=run) for each in words.removesuffix("{overrides}").split()]
    if "--plot" in words:
        import matplotlib.font_manager  # noqa: F401 (which writes its cache)
    given += lab.overrides() * ("{overrides}" in words)
    capsys.readouterr()
    with full_disk(10_000 if "export" in words else 100):  # part way through a tensor
        code = main(given)
    assert code == 2 and "File too large" in one_line(capsys)
    assert not [file for file in lab.folder.rglob("*") if file.is_file() and file.stat().st_size]


def test_ranks_do_not_start_without_room_to_meet(lab):
    with full_disk(30_000), pytest.raises(dragon_exp.RunError, match=r"dragon_exp-.* Make room"):
        lab.train("parallel=ddp")


def test_a_log_that_cannot_be_written_prints_no_traceback(tmp_path, capsys):
    with full_disk(0), logging_to(tmp_path / "train.log"):
        log.info("a line")
    assert capsys.readouterr() == ("a line\n", "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--samples 100000000", "samples must be at most 65,536"),
        ("--samples 0", "samples must be at least 1"),
        ("--tokens 100000000 --json", "tokens must be at most 16,777,216"),
        ("--samples 60000 --tokens 60000", "16,777,216 tokens in all"),
        (f"--window {10**30}", "window must be at most"),
    ],
)
def test_generate_refuses_past_its_limits_before_it_loads_torch(flags, message):
    script = "import sys, dragon_exp.cli as c; print(c.main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "generate", "tests/stored/0.1/run", *flags.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "False"] and message in done.stderr


def test_samples_whose_state_cannot_fit_are_refused(lab, capsys):
    wide = ["model.n_neurons=8192", "model.n_layer=16", "model.n_embd=128"]  # 64 MiB of state
    small = ["data.batch_size=1", "data.seq_len=2", "data.val_max_tokens=2", "trainer.max_steps=1"]
    run = lab.train(*wide, *small, f"data.path={lab.text}")
    capsys.readouterr()
    assert main(["generate", str(run.path), "--samples=65536", "--tokens=1"]) == 2
    assert "need over 8,796.1 GB" in one_line(capsys)


def test_samples_whose_logits_cannot_fit_are_refused(lab):
    trained = dragon_exp.load(lab.train("model=gpt_tiny", "trainer.max_steps=1").path)
    trained.tokenizer.vocab_size = 2**24
    with pytest.raises(UsageError, match=r"need over 35,184.4 GB"):  # 16 positions, 2 bytes each
        trained.stream("a", 20, Sampling(), None, 2**16)
