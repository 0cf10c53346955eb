import json
import math
import random
import shutil

import pytest
import torch
from omegaconf import OmegaConf

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.launch.check_config import check_config
from dragon_exp.models.build import meta_model
from study import corpora, measure, report, tune
from study.families import FAMILIES, PRESETS, SIZES, append, read
from study.llama import Llama
from tests.support import ROOT, sentence

STUDY = ROOT / "study"
TINY = ["data.seq_len=8", "data.batch_size=2", "trainer.max_steps=2", "trainer.compile=false"]
TINY += ["model.n_layer=1", "model.n_embd=16", "model.n_head=2", "model.n_neurons=32"]
TINY += ["model.shifted_heads=1", "trainer.accelerator=cpu", "logger=none"]
TOKENS = torch.randint(50, (2, 9), generator=torch.Generator().manual_seed(0))


def documents(count=200):
    rng = random.Random(0)
    return [f"{index}: {sentence(rng, 30)}" for index in range(count)]


def test_parts_share_no_document_and_do_not_depend_on_the_order(tmp_path):
    sizes = {"val": 1000, "test": 1000, "train": 5000}
    copies = [text.replace("\n", "\r\n") + "\n" for text in reversed(documents())]
    corpora.write_parts(documents(), tmp_path / "a", sizes)
    corpora.write_parts([*copies, "", *documents()], tmp_path / "b", sizes)
    a, b = ([(tmp_path / x / f"{part}.jsonl").read_text() for part in sizes] for x in "ab")
    texts = [[json.loads(line)["text"] for line in part.splitlines()] for part in a]
    assert a == b and len(set().union(*texts)) == sum(map(len, texts))
    for part, size in zip(texts, sizes.values(), strict=True):
        assert size <= sum(len(text.encode()) + 2 for text in part) < size + 300


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A copy of the study's files, and small corpora where they look for them."""
    monkeypatch.chdir(tmp_path)
    for name in ("prose", "code"):
        sizes = {"val": 1000, "test": 1000, "train": 5000}
        corpora.write_parts(documents(), tmp_path / "outputs/corpora" / name, sizes)
    return shutil.copytree(STUDY, tmp_path / "copy", ignore=shutil.ignore_patterns("*.py*"))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_width_keeps_the_parameters(family, size):
    for width in {"1m": (96, 160), "5m": (192, 384), "25m": (384, 768)}[size]:
        keys = tune.keys_of(f"{family}_{size}", tune.Setting(1e-3, width, shifted=0))
        overrides = [f"experiment={family}", *(f"{key}={value}" for key, value in keys.items())]
        config = check_config(dragon_exp.compose(overrides, config_dir=STUDY))
        count = sum(p.numel() for p in meta_model(config.model, 256).parameters())
        assert count == pytest.approx(SIZES[size], rel=0.01)


def test_each_preset_is_the_best_of_its_recorded_trials(study):
    trials, files = read(study / "results/tuning.jsonl"), list(STUDY.glob("experiment/*_*.yaml"))
    assert files
    for file in files:
        own = [trial for trial in trials if trial["preset"] == file.stem]
        assert len(own) == (3 if file.stem.endswith("25m") else 9)
        config = dragon_exp.compose([f"experiment={file.stem}"], config_dir=STUDY)
        for name, value in min(own, key=lambda trial: trial["loss"])["keys"].items():
            assert OmegaConf.select(config, name) == value
        assert tune.Tuner(study).write_preset(file.stem).read_text() == file.read_text()


def test_a_search_runs_each_trial_once_and_writes_the_best(study):
    file = study / "results/tuning.jsonl"
    file.unlink()
    for _ in range(2):
        tune.main(["gpt_25m", *TINY], study)
        assert [trial["preset"] for trial in read(file)] == ["gpt_5m"] * 9 + ["gpt_25m"] * 3
    middle, large = (
        min(x, key=lambda trial: trial["loss"]) for x in (read(file)[:9], read(file)[9:])
    )
    config = dragon_exp.compose(["experiment=gpt_25m"], config_dir=study)
    assert config.model.n_embd == 2 * middle["keys"]["model.n_embd"]
    assert config.optimizer.lr == large["keys"]["optimizer.lr"]
    with pytest.raises(SystemExit):
        tune.main(["gpt_2m"], study)
    with pytest.raises(SystemExit, match="max_steps: 2 -> 1024"):
        tune.main(["gpt_25m"], study)


def test_a_recorded_trial_does_not_stand_for_one_with_another_result(study):
    file, first = study / "results/tuning.jsonl", tune.Setting(8e-3, 128)
    recorded = read(file)
    loss = tune.Tuner(study, ["logger=none"]).loss("gpt_1m", first)
    assert loss == next(trial["loss"] for trial in recorded if trial["preset"] == "gpt_1m")
    for override in ("trainer.max_steps=2", "seed=1", "data.sources.code.path=mine.txt"):
        with pytest.raises(SystemExit, match=f"{override.partition('=')[0]}: .* -> "):
            tune.main(["gpt_1m", override], study)
    assert read(file) == recorded


def test_the_llamas_shifted_keys_are_those_of_the_token_before():
    torch.manual_seed(0)
    shifted, plain = Llama(50, 1, 16, 2, 40, shifted_heads=1), Llama(50, 1, 16, 2, 40)
    plain.load_state_dict(shifted.state_dict())
    seen = []
    for model in (shifted, plain):
        keys = model.causal_lm.model.layers[0].self_attn.k_proj
        keys.register_forward_hook(lambda _, __, output: seen.append(output))
        model(TOKENS)
    assert seen[0][..., :8].equal(seen[1][..., :8]) and not seen[0][:, 0, 8:].any()
    assert seen[0][:, 1:, 8:].equal(seen[1][:, :-1, 8:])


def test_the_llamas_cache_gives_the_logits_of_a_whole_pass():
    torch.manual_seed(0)
    model, cache = Llama(50, 2, 16, 2, 40, shifted_heads=1).double().eval(), None
    for parameter in model.parameters():
        parameter.data *= 5
    for start, stop in ((0, 6), (6, 7), (7, 9)):
        logits, cache = model.read_with_cache(TOKENS[:, start:stop], cache)
        torch.testing.assert_close(logits, model(TOKENS)[:, stop - 1])


def test_a_loss_between_two_sizes_is_on_their_power_law():
    points = [report.Point(x, x, x, [x**-0.5], {}) for x in (1, 100)]
    assert report.loss_at(points, "flops", 25) == pytest.approx(0.2)
    assert report.loss_at(points, "seconds", 101) is None
    small_and_slow = report.Point(0.5, 0.5, 20, [2.0], {})
    assert report.loss_at([small_and_slow, *points], "seconds", 25) == pytest.approx(0.2)


def test_the_sweeps_are_measured_and_reported(study, capsys):
    results = study / "new"
    with pytest.raises(SystemExit, match="needs final"):
        report.report(study, results)
    for kind, keys in {
        "final": ["data=prose_test", "seed=0", *TINY],
        "speed": [*TINY, "trainer.log_every=1"],
        "recall": ["data.pairs=2", "data.distance=0", *TINY[1:]],
    }.items():
        sweep = ["-m", "-cn", kind, "--config-dir", str(STUDY), f"run.name={kind}"]
        assert main([*sweep, "experiment=delta_1m,gpt_1m,llama_1m", *keys]) == 0
        for _ in range(2):
            measure.measure_all(kind, study.parent / "outputs" / kind, results)
        assert len(read(results / f"{kind}.jsonl")) == 3
    times = [each["ms"] for run in read(results / "speed.jsonl") for each in run["generation"]]
    assert len(times) == 6 and min(times) > 0
    [delta], [gpt], [llama] = report.read_curves(results).values()
    assert delta.first["sparsity"] == pytest.approx({"x": 0.5, "g": 0.22}, abs=0.07)
    assert llama.first["by_position"] == pytest.approx([math.log(256)] * 8, abs=0.2)
    assert llama.flops == pytest.approx(gpt.flops + 32 * 6 * 16 * 32, rel=0.02)  # a third matrix
    capsys.readouterr()
    report.report(study / "images", results)
    printed = capsys.readouterr().out
    assert f"| GPT | {gpt.loss:.3f} |" in printed and "2 pairs, 0 between" in printed
    assert f" {times[0]:.2f} ms" in printed
    assert "| GPT | {0[0]:.2f}, {0[7]:.2f} |".format(gpt.first["by_position"]) in printed
    for name in ("study", "study_length"):
        assert (study / f"images/{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_of_another_preset_is_not_measured(study):
    keys = ["data=prose", "run.dir=other/run", *TINY]
    dragon_exp.train(dragon_exp.compose(keys, config_dir=STUDY))
    with pytest.raises(SystemExit, match="no run of the study"):
        measure.measure_all("final", study.parent / "other", study / "new")


def test_the_report_has_means_budgets_and_exponents(tmp_path):
    for family, cost in (("gpt", 1), ("delta", 4), ("dragon", 40)):
        for size, parameters in reversed(SIZES.items()):
            name, flops = {"preset": f"{family}_{size}"}, cost * parameters * 1e9
            speed = {"tokens_per_second": 1e16 / flops, "generation": []}
            append(tmp_path / "speed.jsonl", name | speed)
            for seed in (1, 0):
                record = {"corpus": "code", "seed": seed, "parameters": parameters, "flops": flops}
                loss = (parameters / SIZES["1m"]) ** -0.1 * (0.99, 1.01)[seed]
                append(tmp_path / "final.jsonl", name | record | {"tokens": 100, "loss": loss})
    curves = report.read_curves(tmp_path)
    losses, costs, equal, exponents, *_ = report.tables(curves, tmp_path).values()
    assert losses.startswith("| Family | Code, 0.85M | Code, 4.8M | Code, 25M |")
    assert "| dragon_delta | 1.000 ± 0.014 |" in losses and "| GPT | -0.100 (" in exponents
    assert "| dragon_delta | 3.4, 34 s | 19, 194 s | 102, 1,017 s |" in costs
    delta = f"{(SIZES['25m'] / 4 / SIZES['1m']) ** -0.1:.3f}"  # a quarter of the largest GPT's size
    assert equal.startswith("| Family | Code, 25.4 PFLOP | Code, 254 s |")
    assert f"| The authors' Dragon | – | – |\n| dragon_delta | {delta} | {delta} |" in equal


def test_the_page_has_the_tables_of_the_recorded_runs():
    page, results = (ROOT / "docs/study.md").read_text(encoding="utf-8"), STUDY / "results"
    for title, table in report.tables(report.read_curves(results), results).items():
        assert f"\n\n{table}\n" in page, f"{title}: copy it from python -m study.report"


@pytest.mark.parametrize("kind", measure.SWEEPS)
def test_each_sweep_has_every_family(kind):
    listed = OmegaConf.load(STUDY / f"{kind}.yaml").hydra.sweeper.params.experiment
    assert listed.replace(" ", "").split(",") == PRESETS[: 6 if kind == "recall" else None]
