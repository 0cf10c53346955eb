import sys

import pytest
import rich

from dragon_exp.training.time_left import TimeLeft


def test_plain_lines_off_a_terminal(lab, capsys):
    run = lab.train()
    out = capsys.readouterr().out
    assert "\x1b" not in out and "\r" not in out
    assert all(part in out for part in ("step  8/12  loss ", " val ", " tokens/s", " left"))
    assert "step  7/12" in (run.path / "train.log").read_text()


def test_a_bar_on_a_terminal(lab, capsys, monkeypatch):
    rich.reconfigure()  # rich's shared console, made off a terminal, would draw no bar
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    lab.train()
    assert "━" in capsys.readouterr().out


@pytest.mark.parametrize(("first", "val_every"), [(0, 250), (0, 300), (0, None), (400, 250)])
def test_the_time_left_does_not_jump_at_validations(first, val_every):
    """A step takes 0.1 s and a validation 5 s, after a first step that compiles for 30 s."""
    estimator, now, ends = TimeLeft(first, 1000, val_every), 0, []
    for step in range(first, 1001):
        now += 30 if step == first + 1 else 0.1
        if step in (first, 1000) or (val_every and step % val_every == 0):
            now += 5
            estimator.validated(5)
        if step % 10 == 0 and (left := estimator.seconds(step, now)) and step >= first + 20:
            ends.append(now + left)
    assert len(ends) > 50 and ends == pytest.approx([now] * len(ends))
