"""`compare --metric`, `--sort`, `--where` and `--fit`, the width of its tables, and `list`."""

import csv
import io
import os
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from scipy import stats

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.compare.scaling import power_law
from dragon_exp.runs.files import write_json
from dragon_exp.runs.rows import append_row
from tests.compare.test_compare import Page


def logged(folder, metrics):
    append_row(folder.metrics_file, {"step": 12, **metrics})
    folder.update_summary(last=folder.summary()["last"] | metrics)


@pytest.fixture
def four(lab, copy):
    logged(copy("a", "run.tags=[x,y]", loss=1.0), {"val/accuracy": 0.25, "<my> $x$": 7})
    logged(copy("b", "seed=1", loss=2.0), {"val/accuracy": 0.75})
    logged(copy("c", "optimizer=muon", "optimizer.lr=1e-3", loss=3.0), {"val/accuracy": 0.6})
    logged(stopped := copy("d", "model=gpt_tiny"), {"val/loss": 0.5})
    stopped.update_summary(status="stopped")
    return lab.folder


def test_runs_are_chosen_and_ordered_by_any_key(four, compare):
    for words, expected in {
        "": "abcd",
        "--reverse": "cbad",
        "--sort final_loss": "dabc",
        "--sort val/accuracy": "acbd",
        "--sort val/accuracy --reverse": "bcad",
        "--sort optimizer.lr": "cabd",
        "--sort model --reverse": "dabc",
        "--where model=gpt": "d",
        "--where optimizer!=muon --where status=finished": "ab",
        "--where optimizer.lr=1e-3,0.5": "c",
        "--where val/accuracy>=0.6": "bc",
        "--where run.tags=y": "a",
        "--where model.prenorm=False --where optimizer.momentum=null": "ab",
    }.items():
        runs = compare(four, *words.split(), "--json")[0]["runs"]
        assert "".join(run["name"] for run in runs) == expected, words
    chosen = compare(four, "--where", "name=a,b", "--json")[0]["runs"]
    assert list(chosen[0]["config"]) == ["seed"]


def test_any_metric_is_in_the_tables_the_csv_and_the_page(four, compare):
    words = [four, "--metric", "val/accuracy", "--metric", "<my> $x$"]
    report = compare(*words, "--sort", "val/accuracy", "--reverse", "--json")[0]
    assert report["runs"][2]["metrics"] == {"val/accuracy": 0.25, "<my> $x$": 7}
    assert [group["runs"] for group in report["groups"]] == [["c"], ["a", "b"], ["d"]]
    assert f"0.5000 ± {np.std([0.25, 0.75], ddof=1):.4f}" in compare(*words)[0]
    rows = csv.DictReader(io.StringIO(compare(*words, "--csv")[0]))
    assert [row["val/accuracy"] for row in rows] == ["0.25", "0.75", "0.6", ""]
    compare(*words, "--html", four / "page.html")
    page = Page(four / "page.html")
    assert "<my> $x$" in page.texts and "my" not in {tag for tag, _ in page.tags}
    assert sum("val-accuracy" in tag["id"] for _, tag in page.curves) == 3
    assert "val/accuracy" in compare(four, "--where", "model=dragon")[0]  # all of them have it


def test_bad_choices_are_refused(four, capsys):
    for words, message in {
        "--metric val/acuracy": "Did you mean val/accuracy?",
        "--sort optimiser.lr": "Did you mean optimizer.lr?",
        "--where sed=1": "Did you mean seed?",
        "--where seed": "is no condition",
        "--where seed<low": "needs a number",
        "--where model=gpt_tiny": "Its values are dragon, gpt.",
        "--fit": "at least 3 sizes of one model, and dragon has 1",
        "--fit --csv": "both be printed",
    }.items():
        assert main(["compare", str(four), *words.split()]) == 2
        assert message in capsys.readouterr().err, words


def test_the_tables_fit_the_terminal_and_keep_the_loss(four, copy, compare, monkeypatch):
    name = "龍" * 5 + "long" * 12
    keys = ["model.decay=alibi", "schedule=wsd", "data.seq_len=8", "model.n_layer=2"]
    copy(name, *keys, f"data.separator={'s' * 200}", loss=1.2345)
    for width in (72, 100, 200):
        monkeypatch.setenv("COLUMNS", str(width))
        text = compare(four, "--metric", "val/accuracy")[0]
        assert max(map(cell_len, text.splitlines())) <= width
        assert all(part in text for part in (name, "1.2345", "0.7500", "stopped", "--wide adds"))
    wide = compare(four, "--wide")[0]
    assert "s" * 200 in wide and "--wide" not in wide


@pytest.mark.parametrize("model", ["dragon_tiny", "gpt_tiny"])
def test_sizes_are_those_of_the_model_and_of_plan(shared_lab, command, model):
    more = [f"model={model}"] * (model == "gpt_tiny")
    run = shared_lab.reference(*more)
    (entry,) = command("compare", run.path)["runs"]
    total = sum(p.numel() for p in dragon_exp.load(run.path).model.parameters())
    assert entry["non_embedding_parameters"] == total - 2 * 256 * 16
    rates = run.summary["last"]
    each = rates["perf/tflops"] * 1e12 / rates["perf/tokens_per_second"]
    assert entry["flops"] == pytest.approx(each * 12 * 8 * 16)


def test_a_planted_law_is_found_for_each_family(lab, copy, compare, capsys):
    def sized(name, neurons, loss, *more, **options):
        folder = copy(f"{name}{neurons}", f"model.n_neurons={neurons}", *more, loss=loss, **options)
        spec = folder.spec()
        spec["model"]["shapes"] = {"embed.weight": [256, 16], "encoder": [neurons, 48]}
        write_json(folder.spec_file, spec)
        return folder

    for neurons in (64, 256, 1024):
        law = 9 * (48 * neurons) ** -0.125
        sized("low", neurons, law - 0.1)
        sized("high", neurons, law + 0.1, "seed=1")
        sized("gated", neurons, 5 * (48 * neurons) ** -0.25, "model.mixer=gated")
    sized("badly tuned", 256, 5.0, "optimizer.lr=1")
    sized("unfinished", 4096, 5.0).update_summary(status="stopped")
    sized("gpt", 64, 1.0, "model=gpt_tiny")
    page = lab.folder / "page.html"
    fits = compare(lab.folder, "--fit", "--json", "--html", page)[0]["fits"]
    laws = {(law["family"], law["against"]): law for law in fits}
    for mixer, expected in (("linear", (9, -0.125)), ("gated", (5, -0.25))):
        law = laws[f"dragon mixer={mixer}", "non_embedding_parameters"]
        assert (law["coefficient"], law["exponent"]) == pytest.approx(expected)
        assert law["exponent_interval"] == pytest.approx([expected[1]] * 2)
        assert laws[f"dragon mixer={mixer}", "flops"]["exponent"] < expected[1]
    assert sum(tag["id"].endswith("-line") for _, tag in Page(page).curves) == 4
    assert "No fit for gpt against FLOPs: 1 of the 3" in compare(lab.folder, "--fit")[0]
    sized("other data", 64, 1.0, fingerprint="f")
    assert main(["compare", str(lab.folder), "--fit"]) == 2
    assert "--where data.fingerprint=" in capsys.readouterr().err


@given(st.lists(st.floats(0.5, 5), min_size=3, max_size=30, unique=True))
def test_the_fit_and_its_interval_are_scipys(losses):
    sizes = 1000 * 1.7 ** np.arange(len(losses))
    law = power_law(list(zip(sizes, losses, strict=True)))
    line = stats.linregress(np.log(sizes), np.log(losses))
    margin = stats.t.ppf(0.975, len(losses) - 2) * line.stderr
    expected = [line.slope - margin, line.slope + margin]
    assert law["exponent_interval"] == pytest.approx(expected, abs=1e-6)
    misses = np.exp(line.intercept) * sizes**line.slope / losses - 1
    assert law["worst_miss"] == pytest.approx(np.abs(misses).max(), abs=1e-6)


def test_list_shows_the_newest_first(lab, copy, command, capsys, monkeypatch):
    monkeypatch.chdir(lab.folder)
    assert command("list") == command("list", ".") == {"runs": []}
    for name, hours, loss in (("a", 50, 1.0), ("b", 2.5, 2.0), ("c/d", 0.1, 3.0)):
        folder = copy(f"outputs/{name}", loss=loss)
        if name == "b":
            folder.config_file.unlink()
        for file in folder.path.iterdir():
            os.utime(file, (time.time() - 3600 * hours,) * 2)
    assert main(["list"]) == 0
    c, b, a = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert c == ["6", "min", "finished", "12/12", "3.0000", "outputs/c/d"]
    assert b[:4] == ["2", "h", "incomplete", "12/-"] and a[:2] == ["2", "d"]
    assert [run["loss"] for run in command("list", "outputs/a")["runs"]] == [1.0]
    assert main(["list", "nowhere"]) == 2
