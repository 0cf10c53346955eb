"""`compare`, on real runs and on copies of one whose config and figures are rewritten."""

import csv
import io
import shlex
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.compare.tables import as_csv
from dragon_exp.runs.folder import RunFolder
from tests.own_code import fault
from tests.support import ROOT, wait_until


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text(encoding="utf-8").replace("<wbr>", ""))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    @property
    def curves(self):
        return [tag for tag in self.tags if tag[1].get("id", "").startswith("curve-")]


def test_real_runs_are_ranked_and_folded_over_seeds(lab, compare):
    runs = {
        (lr, seed): lab.train(f"optimizer.lr={lr}", f"seed={seed}", name=f"sweep/{lr},{seed}")
        for lr in (0.001, 0.03)
        for seed in (0, 1)
    }
    assert (lab.folder / "latest").is_symlink()
    report, err = compare(lab.folder, lab.folder / "sweep", lab.folder / "latest", "--json")
    assert list(report) == ["runs", "groups"] and len(report["runs"]) == 4 and err == ""
    for entry in report["runs"]:
        assert list(entry["config"]) == ["optimizer.lr", "seed"]
        run = runs[tuple(entry["config"].values())]
        losses, seconds = run.series("val/loss"), run.series("perf/train_seconds")[12]
        assert (entry["path"], entry["status"]) == (str(run.path), "finished")
        assert (entry["final_loss"], entry["best_loss"]) == (losses[12], min(losses.values()))
        assert entry["tokens_per_second"] == pytest.approx(12 * 8 * 16 / seconds)
        assert entry["name"] in report["groups"][entry["group"]]["runs"]
    finals = [entry["final_loss"] for entry in report["runs"]]
    assert finals == sorted(finals)
    text = compare(lab.folder, "--html", lab.folder / "page.html")[0]
    for group, lr in zip(report["groups"], (0.03, 0.001), strict=True):
        losses = [runs[lr, seed].series("val/loss")[12] for seed in (0, 1)]
        mean, std = np.mean(losses), np.std(losses, ddof=1)
        assert (group["config"], group["n"]) == ({"optimizer.lr": lr}, 2)
        assert group["final_loss"] == pytest.approx({"mean": mean, "std": std})
        assert f"{mean:.4f} ± {std:.4f}" in text
    page = Page(lab.folder / "page.html")
    assert len(page.curves) == 4 * 3 * 2
    assert {"steps", "tokens", "seconds of training"} <= set(page.texts)
    links = [v for _, tag in page.tags for k, v in tag.items() if k.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)


def test_execution_keys_are_shown_but_split_no_group_and_add_no_seed(lab, copy, compare):
    copy("a", loss=1.0)
    copy("b", "parallel=fsdp", "run.tags=[x]", "checkpoint.every=3", "data.path=moved", loss=2.0)
    copy("c", "seed=1", loss=3.5)
    copy("d", "seed=2", loss=9.0).update_summary(status="stopped")
    report = compare(lab.folder, "--json")[0]
    assert report["runs"][1]["config"] == {"seed": 0, "parallel": "fsdp"}
    (group,) = report["groups"]
    assert (group["n"], group["seeds"], group["final_loss"]["mean"]) == (2, [0, 1], 2.5)


@pytest.mark.parametrize(
    ("overrides", "fingerprint", "keys", "warning"),
    [
        (["optimizer=muon"], None, ["optimizer"], None),
        (["groups.embed.freeze_until=3"], None, ["groups.embed.freeze_until"], None),
        (["trainer.max_steps=24"], None, ["trainer.max_steps"], "(1,536 tokens, 3,072 tokens)"),
        (
            ["trainer.max_steps=24", "data.batch_size=4"],
            None,
            ["data.batch_size", "trainer.max_steps"],
            None,
        ),
        (["data.path=other"], "f", ["data.path"], "The data differs"),
        ([], "f", ["data.fingerprint"], "The data differs"),
        (["data.tokenizer=gpt2"], "f", ["data.tokenizer"], "tokenizers differ (bytes, gpt2)"),
        (["data.val_fraction=0.2"], None, ["data.val_fraction"], "validation data"),
        (["task=custom", "task._target_=my.Task"], None, ["task"], "tasks differ (lm, my.Task)"),
    ],
)
def test_only_what_differs_is_shown(lab, copy, compare, overrides, fingerprint, keys, warning):
    copy("a")
    copy("b", *overrides, fingerprint=fingerprint)
    report, err = compare(lab.folder, "--json")
    assert list(report["runs"][0]["config"]) == keys and len(report["groups"]) == 2
    assert err.count("Warning") == bool(warning) and (warning or "") in err


def test_a_live_run_is_told_from_a_killed_one_and_is_left_alone(lab, shared_lab, compare):
    folder = RunFolder(lab.folder / "run")
    shutil.copytree(shared_lab.reference().path, folder.path)
    folder.update_summary(status="running", last={})
    hold = (
        "import sys, pathlib; from dragon_exp.runs.folder import RunFolder\n"
        "with RunFolder(pathlib.Path(sys.argv[1])).writing(): open(sys.argv[2], 'x'); input()"
    )
    command = [sys.executable, "-c", hold, folder.path, lab.folder / "held"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE) as writer:
        try:
            wait_until((lab.folder / "held").exists)
            before = {file: file.stat().st_mtime_ns for file in folder.path.iterdir()}
            (live,) = compare(folder.path, "--json")[0]["runs"]
            assert {file: file.stat().st_mtime_ns for file in folder.path.iterdir()} == before
            with pytest.raises(dragon_exp.UsageError, match="Another process"), folder.writing():
                pass
        finally:
            writer.kill()
    (dead,) = compare(folder.path, "--json")[0]["runs"]
    assert (live["status"], dead["status"]) == ("running", "killed")
    assert live["final_loss"] == shared_lab.reference().series("val/loss")[12]


def test_a_failed_run_shows_its_cause_and_counts_in_no_mean(lab, compare):
    with pytest.raises(dragon_exp.RunError):
        lab.train(*fault("raise", 6))
    report = compare(lab.folder, "--json")[0]
    assert (report["runs"][0]["status"], report["runs"][0]["step"]) == ("failed", 5)
    assert (report["groups"][0]["n"], report["groups"][0]["final_loss"]["mean"]) == (0, None)
    assert "run: ZeroDivisionError: planted" in compare(lab.folder)[0]


def test_half_written_runs_hide_no_other(lab, copy, compare):
    whole = copy("whole").path
    damages = {
        "gone": None,
        "empty": lambda data: b"",
        "cut": lambda data: data[: len(data) // 2],
        "zeros": lambda data: b"\0\xff" * 50,
        "list": lambda data: b"[1]\n",
        "odd": lambda data: b'{"step": 1, "val/loss": NaN, "last": 3, "data": 1}\n',
    }
    files = ("config.yaml", "spec.json", "summary.json", "metrics.jsonl")
    for file in files:
        for name, damage in damages.items():
            target = shutil.copytree(whole, lab.folder / f"{file} {name}") / file
            target.write_bytes(damage(target.read_bytes())) if damage else target.unlink()
    (lab.folder / "loop").symlink_to(lab.folder)
    (lab.folder / "latest").symlink_to("removed")
    page = lab.folder / "page.html"
    runs = compare(lab.folder, "--json", "--html", page)[0]["runs"]
    assert len(runs) == 1 + len(files) * len(damages) and Page(page).curves
    for run in runs:
        file = run["name"].partition(" ")[0]
        if file in files[:3]:
            assert run["status"] == "incomplete" and file in run["problem"]
        assert run["final_loss"] is not None
    assert len(compare(lab.folder, "--csv")[0].splitlines()) == 1 + len(runs)
    for name in ("config.yaml gone", "spec.json odd", "metrics.jsonl empty"):
        assert name in compare(lab.folder / name, "--html", page)[0]


def test_users_text_stays_text(lab, copy, compare):
    names = ["<script>", "=1+1", "a b,c=d $\\x$ é", "\x1b[2J\n"]
    for index, name in enumerate(names):
        folder = copy(name, f"data.separator=@<img src={index}>")
    folder.update_summary(status="failed", error="</pre><script>alert(1)</script>")
    file = lab.folder / "a b,c=d" / "page.html"
    text, err = compare(lab.folder, "--html", file, "--csv", file.with_suffix(".csv"))
    assert shlex.split(err.splitlines()[0]) == ["Wrote", str(file)] and "\x1b" not in text
    page = Page(file)
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert {*names[:3], "@<img src=0>", "</pre><script>alert(1)</script>"} <= set(page.texts)
    with file.with_suffix(".csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert {row["name"] for row in rows} == {*names, "'=1+1"} - {"=1+1"}
    assert all(row["data.separator"].startswith("'@") for row in rows)
    assert [compare(row["path"], "--json")[0]["runs"][0]["path"] for row in rows] == [
        row["path"] for row in rows
    ]


@given(st.text("=+-@ \t\r\n\",'a1"), st.floats(allow_nan=False))
def test_a_csv_cell_is_never_a_formula_and_loses_nothing(text, number):
    written = as_csv([{"name": text, "config": {"key": number}}])
    (name, key) = list(csv.reader(io.StringIO(written, newline="")))[1]
    assert name in (text, f"'{text}") and not name.lstrip().startswith(tuple("=+-@"))
    assert float(key) == number


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["a/config.yaml"], "is not a folder"),
        (["a", "empty"], "no run in empty"),
        (["--html", "empty", "a"], "put --html last"),
        (["a", "--csv", "a/config.yaml/x"], "Cannot write"),
        (["a", "--csv", "--json"], "both be printed"),
    ],
)
def test_bad_input(lab, copy, capsys, monkeypatch, words, message):
    copy("a")
    (lab.folder / "empty").mkdir()
    monkeypatch.chdir(lab.folder)
    assert main(["compare", *words]) == 2
    assert message in capsys.readouterr().err


def test_it_imports_no_torch(shared_lab, tmp_path):
    words = ["compare", shared_lab.reference().path, "--html", tmp_path / "page.html"]
    command = [sys.executable, "-X", "importtime", "-m", "dragon_exp", *words]
    done = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported and "torch" not in imported
