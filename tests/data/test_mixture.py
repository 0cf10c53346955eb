"""Mixtures: their rows, their losses, their report, and what they refuse."""

import json
import math
import shutil
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.cli import main
from dragon_exp.data.build import build_dataset
from dragon_exp.data.reading.downloads import refuse_downloads
from dragon_exp.launch.check_config import check_config
from dragon_exp.plan import sources as planned
from tests.own_code import fault
from tests.support import assert_identical, assert_same_result

STREAM = ["task=lm_stream", "task.stretch=4", "model.decay=alibi"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three sources that share no character, each with a reading key of its own."""
    folder = tmp_path_factory.mktemp("three sources é")
    digits = "".join(str(n) for n in range(1000))
    (folder / "digits.txt").write_text(digits, encoding="utf-16")
    words = ["".join(chr(97 + int(digit)) for digit in str(n * n)) for n in range(300)]
    (folder / "lower.jsonl").write_text("\n".join(json.dumps({"body": w}) for w in words))
    (folder / "upper.txt").write_text("".join(words[:60]).upper())
    (folder / "other.txt").write_text("".join(words[-9:]).upper())
    return folder


@pytest.fixture(scope="module")
def mixture(folder):
    sources = {
        "digits": {"path": folder / "digits.txt", "encoding": "utf-16", "weight": 0.7},
        "lower": {"path": folder / "lower.jsonl", "text_field": "body", "separator": "z"},
        "upper": {"path": folder / "upper.txt", "val_path": folder / "other.txt", "weight": 0},
    }
    sources["lower"] |= {"weight": 0.3}
    sources["digits"] |= {"weight_from.8": 0.2}
    sources["upper"] |= {"weight_from": "{8:0.5}"}
    keys = [f"data.sources.{n}.{k}={v}" for n, own in sources.items() for k, v in own.items()]
    return ["data.path=null", "model.n_layer=2", *keys]


def dataset_of(lab, *overrides):
    return build_dataset(check_config(dragon_exp.compose(lab.overrides(*overrides))), None)


def rows_of(dataset, steps):
    return [bytes(row.tolist()) for k in steps for row in dataset.batch(k, range(8))["inputs"]]


def source_of(row):
    return "digits" if row.isdigit() else "lower" if row.islower() else "upper"


def test_rows_follow_the_weights_and_each_source_has_its_own_order(lab, mixture):
    dataset = dataset_of(lab, *mixture)
    before, after = rows_of(dataset, range(5)), rows_of(dataset, range(8, 13))
    assert Counter(map(source_of, before)) == {"digits": 28, "lower": 12}
    assert Counter(map(source_of, after)) == {"digits": 8, "lower": 12, "upper": 20}
    whole, part = dataset.batch(9, range(8)), dataset.batch(9, range(3, 6))
    assert all(part[name].equal(whole[name][3:6]) for name in whole)
    assert whole["inputs"][:, 1:].equal(whole["targets"][:, :-1])

    alone = dataset_of(lab, *mixture, "data.sources.lower=null", "data.sources.upper=null")
    digits = [row for row in rows_of(dataset, range(30)) if source_of(row) == "digits"]
    assert digits == rows_of(alone, range(30))[: len(digits)] and len(set(digits)) == len(digits)
    assert rows_of(dataset_of(lab, *reversed(mixture)), range(5)) == before
    assert rows_of(dataset_of(lab, *mixture, "seed=1"), range(5)) != before


def test_each_source_has_its_own_validation_loss(shared_lab, folder, mixture, command):
    run = shared_lab.reference(*mixture)
    last, model = run.rows[-1], dragon_exp.load(run.path).model
    digits = (folder / "digits.txt").read_text(encoding="utf-16").encode()
    lower = "z".join(
        json.loads(x)["body"] for x in (folder / "lower.jsonl").read_text().split("\n")
    )
    held_out = {
        "digits": digits[int(0.9 * len(digits)) :][:166],
        "lower": lower.encode()[int(0.9 * len(lower)) :][:166],
        "upper": (folder / "other.txt").read_bytes(),
    }
    sums = {}
    for name, text in held_out.items():
        tokens = torch.tensor(list(text))
        windows = zip(tokens[:-1].split(16), tokens[1:].split(16), strict=True)
        with torch.no_grad():
            losses = [F.cross_entropy(model(x[None])[0], y, reduction="sum") for x, y in windows]
        sums[name] = float(sum(losses))
        assert last[f"val/{name}/loss"] == pytest.approx(sums[name] / (len(text) - 1), rel=1e-5)
        bits = sums[name] / math.log(2) / len(text[1:].replace(b"z", b""))
        assert last[f"val/{name}/bits_per_byte"] == pytest.approx(bits, rel=1e-5)
    targets = sum(len(text) - 1 for text in held_out.values())
    assert last["val/loss"] == pytest.approx(sum(sums.values()) / targets, rel=1e-5)
    validated = {key: value for key, value in last.items() if key.startswith("val/")}
    report = command("eval", run.path)
    assert {key: report[key] for key in validated} == pytest.approx(validated, rel=1e-5)
    other = command("eval", run.path, "--data", folder / "other.txt")
    assert other["val/loss"] == pytest.approx(last["val/upper/loss"], rel=1e-5)


def test_an_anneal_with_its_own_bpe_gives_one_curve_on_single_and_fsdp_across_a_kill(lab, mixture):
    keys = [*mixture, "data.tokenizer=bpe", "data.vocab_size=280", "checkpoint.every=3"]
    reference = lab.reference(*keys)
    keys += ["parallel=fsdp", f"data.cache_dir={lab.folder / 'cache'}"]  # so it trains a BPE too
    with pytest.raises(RunError, match="SIGKILL"):
        lab.train(*keys, *fault("SIGKILL", 8, rank=1))
    shutil.rmtree(lab.folder / "cache")
    run = lab.train(*keys)
    assert "Continuing from step" in (run.path / "train.log").read_text()
    assert not (lab.folder / "cache" / "bpe").exists()  # it came from the checkpoint
    assert len(run.tensors()["embed.weight"]) == 280
    assert_same_result(run, reference)
    for key in ("val/digits/loss", "val/lower/loss", "val/upper/loss"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-4)


@pytest.mark.parametrize(
    ("experiment", "layout"),
    [([], "gpipe"), pytest.param(STREAM, "fsdp", marks=pytest.mark.slow)],
    ids=["pipeline", "streamed"],
)
def test_layouts_give_the_one_process_result(lab, shared_lab, mixture, experiment, layout):
    reference = shared_lab.reference(*mixture, *experiment)
    run = lab.train(*mixture, *experiment, f"parallel={layout}", "data.micro_batch_size=2")
    assert_same_result(run, reference)
    for key in ("val/digits/loss", "val/lower/loss", "val/upper/loss"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-4)


def test_a_streamed_row_reads_on_in_one_source(lab, folder, mixture):
    dataset = dataset_of(lab, *mixture, *STREAM, "trainer.max_steps=10")
    texts = {"digits": (folder / "digits.txt").read_text(encoding="utf-16").encode()}
    texts["upper"] = (folder / "upper.txt").read_bytes()
    rows = rows_of(dataset, range(8, 12))
    stretches = [b"".join(rows[row::8]) for row in range(8)]
    assert {*map(source_of, stretches)} == {"digits", "lower", "upper"}
    assert all(each.islower() or each in texts[source_of(each)] for each in stretches)
    drawn = Counter(map(source_of, rows_of(dataset, range(10))))
    reported = dataset.spec_entries()["sources"]
    assert {name: each["drawn_tokens"] // 16 for name, each in reported.items()} == drawn
    assert dataset.validation_batch(range(dataset.validation_rows))["inputs"].shape[1] == 64


def test_a_run_continues_on_moved_files_but_not_on_other_weights(lab, shared_lab, folder, mixture):
    run = lab.train(*mixture, "trainer.stop_at=6")
    with pytest.raises(UsageError, match=r"data.sources.upper.weight_from: \{8: 0.5\} -> \{9"):
        lab.train(*mixture, "data.sources.upper.weight_from={9:0.5}")
    with pytest.raises(UsageError, match="holds a run on other data"):
        lab.train(*mixture, f"data.sources.upper.path={lab.text}")
    moved = shutil.copy(folder / "upper.txt", lab.folder)
    more = [f"data.sources.upper.path={moved}", "trainer.stop_at=null"]
    assert main(["--config-path", str(run.path), *more]) == 0
    assert_identical(run, shared_lab.reference(*mixture))


def test_plan_and_prepare_show_tokens_and_epochs(
    lab, folder, mixture, command, capsys, monkeypatch
):
    length = ["trainer.max_steps=null", f"trainer.max_tokens={48 * 8 * 16}"]
    overrides = lab.overrides(*mixture, *length, f"data.cache_dir={lab.folder}")
    size = len((folder / "upper.txt").read_bytes())
    upper = {"train_tokens": size, "drawn_tokens": 40 * 4 * 16, "epochs": 40 * 4 * 16 / size}
    config = check_config(dragon_exp.compose(lab.overrides(*mixture)))
    assert planned.plan_sources(config)[0]["upper"]["train_tokens"] == size

    monkeypatch.setattr(planned, "MOST_BYTES", 100)
    report = command("plan", *overrides)
    assert report["sources"]["upper"]["drawn_tokens"] == upper["drawn_tokens"]
    assert report["sources"]["upper"]["epochs"] is None and "Run prepare" in str(report["notes"])
    assert not (lab.folder / "tokens").exists()

    report = command("prepare", *overrides)
    assert upper.items() <= report["sources"]["upper"].items()
    assert [each.split(" times")[0] for each in report["warnings"]] == [
        f"data.sources.upper is repeated {upper['epochs']:.1f}"
    ]
    for name in ("prepare", "plan"):
        assert main([name, *overrides]) == 0
        printed = "".join(capsys.readouterr())
        assert f"2,560  41.7%   {upper['epochs']:.2f}" in printed and "is repeated" in printed


def test_warnings(lab, folder, mixture):
    shared = [f"data.sources.all.path={folder}/[ou]*r.txt", "data.sources.all.weight=0"]
    warnings = dataset_of(lab, *mixture, *shared, "trainer.max_steps=8").spec_entries()["warnings"]
    assert "The sources upper and all both read" in warnings[0]
    assert "changes at step 8, but the run has only 8 steps" in warnings[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=x", "data.path has no effect beside data.sources"),
        ("data.sources.new.weight=1", "data.sources.new has no text"),
        ("data.sources.new.path=nowhere", "data.sources.new.path=.*nowhere does not exist"),
        ("data.sources.new.path=OTHER", "would train on .*other.txt, which data.sources.upper"),
        ("data.sources.lower.text_field=text", "Set data.sources.lower.text_field"),
        ("data.sources.lower.encoding=klingon", "data.sources.lower.encoding=klingon is not"),
        ("data.sources.lower.wieght=1", "Did you mean data.sources.lower.weight"),
        ("data.sources.lower.seq_len=8", "cannot differ between sources. Set data.seq_len"),
        ("data.sources.lower.weight=-1", "must be at least 0"),
        ("data.sources.lower.weight=1e-9", "has under 0.001% of the weight"),
        ("data.sources.lower.weight=0 data.sources.digits.weight=0", "weight 0 from step 0"),
        ("data.sources.lower.weight_from.late=1", "'late' is not a step"),
        ("data.sources.lower.weight_from.5=nan", "weight_from.5 must be a finite number"),
        ("data.sources.lower.weight_from.0=1", "The weight at step 0 is"),
        ("data.sources.lower.weight_from=5", "must be a mapping"),
        ("data.sources.new=text.txt", "must be a mapping of keys, such as data.sources.new.path"),
        ("task=lm_stream", "Set task.stretch"),
        ("task=lm_stream task.stretch=3", r"multiple of task.stretch \(3\)"),
    ],
)
def test_refusals(lab, folder, mixture, overrides, message):
    overrides = [each.replace("OTHER", str(folder / "other.txt")) for each in overrides.split()]
    with pytest.raises(UsageError, match=message):
        lab.train(*mixture, *overrides)
    assert not (lab.folder / "run").exists()


def test_a_stored_sources_download_needs_consent(shared_lab, mixture):
    remote = ["data.sources.far.url=file:///a.txt", f"data.sources.far.sha256={'a' * 64}"]
    config = check_config(dragon_exp.compose(shared_lab.overrides(*mixture, *remote)))
    with pytest.raises(UsageError, match=r"add data\.sources\.far\.url=file"):
        refuse_downloads(config, [], lambda: None)
    refuse_downloads(config, remote[:1], lambda: None)
