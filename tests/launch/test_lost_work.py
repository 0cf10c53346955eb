"""Removed or changed files never cost a run its record, or change its result unnoticed."""

import json
import os
import random
import shutil

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import save_file

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.cli import main
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading import corpus
from dragon_exp.data.reading.tokenizers import ByteTokenizer, restore_tokenizer
from dragon_exp.runs.checkpoints import Checkpoint, without_carried
from tests.own_code import fault
from tests.support import ROOT, Run, assert_identical
from tests.sweep.support import launches


def copy_of(run, lab):
    return Run(shutil.copytree(run.path, lab.folder / "run", symlinks=True))


def records(run):
    return {file.name: file.read_bytes() for file in run.path.glob("[!.]*.*")}


def edit(file, change):
    manifest = json.loads(file.read_text())
    change(manifest)
    file.write_text(json.dumps(manifest))


@pytest.mark.parametrize("removed", ["checkpoints", "checkpoints/step-00000012"])
def test_a_finished_run_without_its_checkpoints_is_not_trained_again(lab, shared_lab, removed):
    run = copy_of(shared_lab.reference(), lab)
    shutil.rmtree(run.path / removed)
    before = records(run)
    with pytest.raises(UsageError, match=r"reached step 12, but its .* removed"):
        lab.train()
    assert records(run) == before
    if removed == "checkpoints":
        with pytest.raises(UsageError, match="were removed"):
            dragon_exp.load(run.path)


def test_a_crashed_run_starts_over_only_if_it_never_saved(lab):
    for step in (3, 6):  # the first checkpoint is at step 4
        with pytest.raises(RunError, match="planted"):
            lab.train(*fault("raise", step))
    shutil.rmtree(lab.folder / "run" / "checkpoints")
    with pytest.raises(UsageError, match="checkpoints were removed"):
        lab.train()
    assert Run(lab.folder / "run").rows[-1]["step"] == 5


def test_a_run_that_lost_its_config_still_refuses_other_settings(lab, shared_lab):
    run = lab.train("trainer.stop_at=5")
    (run.path / "config.yaml").unlink()
    for change, named in (("seed=1", "seed: 0 -> 1"), (f"data.path={lab.text}", "other data")):
        with pytest.raises(UsageError, match=named):
            lab.train(change)
    assert_identical(lab.train(), shared_lab.reference())


def test_a_bundle_goes_on_past_a_finished_stage_without_checkpoints(lab):
    (file := lab.folder / "two.yaml").write_text("stages: [{name: a}, {name: b, init_from: a}]")
    words = ["bundle", str(file), *lab.overrides("trainer.max_steps=2")]
    assert main([*words, "b:trainer.stop_at=1"]) == 0
    shutil.rmtree(lab.folder / "run" / "a" / "checkpoints")
    assert main(words) == 0
    assert launches(Run(lab.folder / "run" / "a")) == 1
    assert Run(lab.folder / "run" / "b").summary["status"] == "finished"


CHANGES = {
    "step": lambda m: m.update(step=m["step"] + 1),
    "no files": lambda m: m.pop("files"),
    "empty files": lambda m: m.update(files={}),
    "no state": lambda m: m.pop("state"),
    "validation": lambda m: m.update(owes_validation=True),
    "format": lambda m: m.update(checkpoint_format=None),
    "config": lambda m: m["config"].update(seed="x"),
    "renamed checksum": lambda m: m.update(checksun=m.pop("checksum", "")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_released", [False, True])
def test_a_changed_manifest_is_damage(shared_lab, tmp_path, change, is_released):
    run = ROOT / "tests/stored/0.1/run" if is_released else shared_lab.reference().path
    last = (run / "checkpoints" / "last").resolve()
    path = shutil.copytree(last, tmp_path / last.name)
    assert Checkpoint(path).damage() is None
    edit(path / "checkpoint.json", CHANGES[change])
    with pytest.raises(UsageError, match=r"is damaged: checkpoint.json"):
        dragon_exp.load(path)


def test_a_run_falls_back_from_a_changed_manifest(lab, shared_lab):
    checkpoints = lab.train("trainer.stop_at=8").path / "checkpoints"
    edit(checkpoints / "last" / "checkpoint.json", lambda m: m["config"].update(seed=1))
    assert_identical(lab.train(), shared_lab.reference())
    assert (checkpoints / "damaged-step-00000008").is_dir()


@pytest.mark.parametrize("header", ["[]", "{}", '{"export_format": 1, "step": 4}'])
def test_an_export_with_a_broken_header_is_refused(tmp_path, header):
    save_file({"x": np.zeros(1)}, tmp_path / "model", {"dragon_exp": header})
    with pytest.raises(UsageError, match="is damaged"):
        dragon_exp.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["tokens", "learned", "meta.json"])
def test_a_run_resumes_on_a_rebuilt_cache_if_it_was_zeroed(lab, shared_lab, name, capsys):
    cache = f"data.cache_dir={lab.folder / 'cache'}"
    lab.train(cache, "trainer.stop_at=5")
    [file] = lab.folder.glob(f"cache/tokens/*/{name}")
    file.write_bytes(bytes(file.stat().st_size))
    assert_identical(lab.train(cache), shared_lab.reference())
    assert "damaged token cache" in capsys.readouterr().err


def test_a_large_cache_is_read_only_after_a_change(tmp_path, monkeypatch):
    size, process = 2**22, psutil.Process()
    if not hasattr(process, "io_counters"):
        pytest.skip("this system does not count reads")
    for module in ("corpus", "sources"):
        monkeypatch.setattr(f"dragon_exp.data.reading.{module}.LARGE", size)
    (text := tmp_path / "text.txt").write_bytes(b"abcd" * (size // 4))

    def read():
        return corpus.open_corpus([text], TextConfig(cache_dir=str(tmp_path)), ByteTokenizer())

    file = read().folder / "tokens"
    before = process.io_counters().read_chars
    assert read().was_cached and process.io_counters().read_chars - before < size / 10
    stat = file.stat()
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        with file.open("r+b") as stream:  # one byte, which no sample has, under the old time
            stream.write(b"a\0")
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    again = read()
    assert not again.was_cached and again.tokens.tobytes() == text.read_bytes()


def test_the_api_leaves_the_callers_generators_alone(lab):
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert (
        draws(lambda: None)
        == draws(lambda: lab.train("trainer.max_steps=1"))
        == draws(lambda: dragon_exp.load(lab.folder / "run").generate("a", 3))
    )


def test_the_tokenizer_takes_one_text_or_a_list(shared_lab):
    tokenizer = dragon_exp.load(shared_lab.reference().path).tokenizer
    assert tokenizer.encode("The é") == [84, 104, 101, 32, 195, 169]
    assert [each.tolist() for each in tokenizer.encode(["a", "bc"])] == [[97], [98, 99]]
    assert tokenizer.decode(torch.tensor([84, 195, 169])) == "Té"


def test_a_state_dict_says_which_dropout_it_gets(lab, shared_lab, capsys):
    file = lab.folder / "bdh.pt"
    assert main(["export", str(shared_lab.reference().path), "--format=bdh", f"--out={file}"]) == 0
    base = [each for each in lab.overrides("trainer.max_steps=1") if "dropout" not in each]
    for dropout, more in ((0.1, []), (0.0, ["model.dropout=0", "run.name=none"])):
        assert main([*base, f"run.init_from={file}", *more]) == 0
        out = capsys.readouterr().out
        assert f"records no dropout. This run has model.dropout={dropout};" in out
        assert "differs" not in out


def test_a_damaged_stored_tokenizer_is_refused():
    with pytest.raises(UsageError, match="stored with these weights is damaged"):
        restore_tokenizer("{")


def test_a_checkpoint_without_its_carried_state_is_whole():
    stored = Checkpoint((ROOT / "tests/stored/0.1-stream/run/checkpoints/last").resolve())
    with without_carried(stored) as path:
        assert path != stored.path and Checkpoint(path).damage() is None
