"""Bundles, against the same stages given as separate commands."""

import json
import re
import signal

import pytest

from dragon_exp.cli import main
from dragon_exp.config.compose import SWEEPS
from dragon_exp.sweep.bundle_file import read_bundle
from tests.own_code import fault
from tests.support import assert_identical
from tests.sweep.support import jobs_in, launches, next_commands, statuses

READY = "pretrain_finetune"
SHORT = "trainer.max_steps=4"


def bundle(lab, *more, file=READY, flags=()):
    """The model's keys go to the first stage alone: the others inherit them."""
    given = lab.overrides(f"data.path={lab.text}", SHORT, *more, name="bundle")
    own = [f"pretrain:{each}" if each.startswith("model.") else each for each in given]
    return main(["bundle", str(file), *flags, *own])


def counts(lab):
    return {name: launches(run) for name, run in jobs_in(lab.folder / "bundle").items()}


def test_a_bundle_interrupted_in_its_second_stage_ends_as_separate_runs_do(lab, capsys):
    blow = [f"finetune:{each}" for each in fault("SIGTERM", 2)]
    assert bundle(lab, *blow) == 128 + signal.SIGTERM
    folder = lab.folder / "bundle"
    assert statuses(folder) == {"pretrain": "finished", "finetune": "stopped"}
    assert main(next_commands(capsys.readouterr().out)[0]) == 0
    assert counts(lab) == {"pretrain": 1, "finetune": 2, "thaw": 1}

    stages, same = jobs_in(folder), [f"data.path={lab.text}", SHORT]
    first = lab.train(*same, name="1")
    second = lab.train(*same, f"run.init_from={first.path}", "freeze=embeddings", name="2")
    third = lab.train(*same, f"run.init_from={second.path}", name="3")
    for name, alone in {"pretrain": first, "finetune": second, "thaw": third}.items():
        assert_identical(stages[name], alone)
    embeddings = [run.tensors()["embed.weight"] for run in (first, second, third)]
    assert embeddings[0].equal(embeddings[1]) and not embeddings[1].equal(embeddings[2])


def test_a_failure_is_recorded_and_stops_the_bundle(lab, capsys):
    blow = [f"finetune:{each}" for each in fault("raise", 2)]
    assert bundle(lab, *blow, flags=["--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [stage["status"] for stage in report["stages"]] == ["finished", "failed", "waiting"]
    stored = json.loads((lab.folder / "bundle" / "bundle.json").read_text())
    assert stored["status"] == "failed" and "planted" in stored["stages"][1]["error"]
    assert not (lab.folder / "bundle" / "thaw").exists()


def test_a_changed_stage_starts_over_with_those_that_it_feeds(lab, capsys):
    def ids():
        runs = jobs_in(lab.folder / "bundle")
        return {name: run.read("spec.json")["id"] for name, run in runs.items()}

    def renewed(*more):
        before = ids()
        assert bundle(lab, *more) == 0
        return {name for name, new in ids().items() if new != before[name]}

    assert bundle(lab) == 0
    assert renewed("trainer.log_every=2") == set()
    assert renewed("finetune:seed=1") == {"finetune", "thaw"}
    assert "finetune has changed (seed: 0 -> 1)" in capsys.readouterr().out
    assert renewed("finetune:seed=1", "finetune:trainer.max_steps=6") == {"thaw"}
    assert counts(lab) == {"pretrain": 1, "finetune": 2, "thaw": 1}
    longer = ["finetune:seed=1", "finetune:trainer.max_steps=6"]
    assert renewed(*longer, f"thaw:data.path={lab.pairs}") == {"thaw"}
    kept = statuses(lab.folder / "bundle" / ".superseded")
    assert kept == dict.fromkeys(["finetune-1", "thaw-1", "thaw-2", "thaw-3"], "finished")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    text = (SWEEPS / f"{READY}.yaml").read_text()
    (tmp_path / "b.yaml").write_text(text, encoding, newline="\r\n")
    assert read_bundle(str(tmp_path / "b.yaml")) == read_bundle(READY)


def test_overrides_may_be_a_mapping_whose_values_stay_as_typed(tmp_path):
    keys = "{logger.group: 1.10, optimizer: {lr: 1e-3, betas: [0.9, 0.99]}, run.tags: [no]}"
    (tmp_path / "b.yaml").write_text(f"stages: [{{name: 1, overrides: {keys}}}]")
    assert read_bundle(str(tmp_path / "b.yaml")).stages[0].overrides == [
        "logger.group=1.10",
        "optimizer.lr=1e-3",
        "optimizer.betas=[0.9,0.99]",
        "run.tags=[no]",
    ]


@pytest.mark.parametrize("text", ["[" * 2000, "name: a\x07"], ids=["deep", "control character"])
def test_yaml_that_cannot_be_read_gets_one_line(tmp_path, text, capsys):
    (tmp_path / "b.yaml").write_text(text)
    assert main(["bundle", str(tmp_path / "b.yaml")]) == 2
    assert re.fullmatch(r"Error: Cannot read .* Correct the YAML.\n", capsys.readouterr().err)


BAD = {
    "": "must be a mapping",
    "stages: []": "stages must be a list",
    "stages: [": "line 1",
    "stage: [a]": r"Did you mean stages\?",
    "name: a\nname: b": "line 2: name is given twice",
    "bundle_format: 2": "Upgrade",
    "stages: [{name: ../a}]": "cannot name a folder",
    "stages: [{name: a}, {name: a}]": "two stages",
    "stages: [{name: a, init_from: b}, {name: b}]": "not an earlier stage",
    "stages: [{name: a, overrides: [run.dir=x]}]": "sets run.dir",
    "stages: [{name: a, overrides: seed=1}]": "must be a list",
    "stages: [{name: a}]": "pretrain:model.n_layer=4 names no stage",
    "stages: [{name: pretrain}, {name: b, overrides: [sed=1]}]": r"Stage b: .* seed\?",
    "stages: [{name: pretrain}, {name: b, overrides: [groups.x.lr_scale=2]}]": "no parameter",
    "stages: [{name: pretrain}, {name: b, init_from: pretrain, overrides: [model.n_embd=8]}]": (
        "Stage b: The weights .* do not fit"
    ),
}


@pytest.mark.parametrize("text", BAD)
def test_a_bad_bundle_starts_nothing(lab, text, capsys):
    file = lab.folder / "b.yaml"
    file.write_text(text)
    assert bundle(lab, file=file) == 2
    assert re.search(BAD[text], capsys.readouterr().err)
    assert list(lab.folder.iterdir()) == [file]
