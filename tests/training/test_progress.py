import sys

import rich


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
