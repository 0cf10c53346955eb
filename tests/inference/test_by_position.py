"""`eval --by-position` against one long pass over the same text."""

import json

import pytest
import torch
import torch.nn.functional as F

import dragon_exp
from dragon_exp.cli import main

SMALL = ("model.n_layer=1", "trainer.max_steps=4")
STREAMED, GPT = (*SMALL, "task=lm_stream", "task.chunk=8"), (*SMALL, "model=gpt_tiny")


def evaluate(capsys, run, *flags, code=0):
    capsys.readouterr()
    words = ["eval", run.path, "--device", "cpu", *flags]
    assert main(list(map(str, words))) == code
    return capsys.readouterr()


def test_each_window_has_the_loss_of_one_long_pass(shared_lab, tmp_path, capsys):
    runs = [shared_lab.reference(*experiment) for experiment in (STREAMED, SMALL, GPT)]
    text, plot = shared_lab.text.read_bytes()[:300], tmp_path / "new folder" / "a $x^$.png"
    (tmp_path / "text.txt").write_bytes(text)
    flags = ["--by-position", "--data", tmp_path / "text.txt", "--max-tokens", 9999, "--json"]
    flags += ["--beside", runs[1].path, "--beside", runs[2].path, "--plot", plot]
    report = json.loads(evaluate(capsys, runs[0], *flags).out)
    rows = torch.tensor([list(text[start : start + 257]) for start in (0, 16, 32)])
    for run, each in zip(runs, [report, *report["beside"]], strict=True):
        logits = dragon_exp.load(run.path).model(rows[:, :-1])
        losses = F.cross_entropy(logits.mT, rows[:, 1:], reduction="none").view(3, 16, 16)
        found = [row["loss"] for row in each["by_position"]]
        assert found == pytest.approx(losses.mean((0, 2)).tolist(), rel=1e-5)
        assert each["name"] == run.path.name
    last = report["by_position"][-1]
    assert (last["start"], last["stop"], last["targets"]) == (240, 256, 48)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_table_stops_with_the_text_and_leaves_out_prompts(shared_lab, capsys):
    run = shared_lab.reference(*STREAMED)
    targets = json.loads(evaluate(capsys, run, "--json").out)["targets"]
    out, err = evaluate(capsys, run, "--by-position")
    assert "16 windows are 256 tokens, and the text has 165" in out + err
    table = [line.split() for line in out.splitlines() if line[:6].strip().isdigit()]
    assert [row[:2] for row in table[::10]] == [["1", "0-15"], ["11", "160-164"]]
    assert sum(int(row[2]) for row in table) == targets < 165


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--windows", 4], "--windows needs --by-position"),
        (["--by-position", "--windows", 0], "at least 1"),
        (["--by-position", "--windows", 11], "11 windows are 176 tokens, and the text has 165"),
        (["--by-position", "--plot", "loss.txt"], "must name a .png, .svg or .pdf file"),
        (["--by-position", "--beside", "nowhere"], "nowhere does not exist"),
    ],
)
def test_bad_flags(shared_lab, capsys, flags, message):
    assert message in evaluate(capsys, shared_lab.reference(*STREAMED), *flags, code=2).err


def test_a_model_that_cannot_read_so_far_says_so(lab, capsys):
    run = lab.train(
        *SMALL, "model=custom", "model._target_=tests.tasks.stream.own_stream.FixedLength"
    )
    flags = ["--by-position", "--windows", 2, "--trust-code"]
    assert "cannot read 32 tokens at once" in evaluate(capsys, run, *flags, code=2).err
