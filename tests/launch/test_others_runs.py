"""A run from someone else runs no code, reads no variable, fetches nothing and writes nowhere."""

import functools
import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest
import yaml

from dragon_exp.cli import main
from dragon_exp.config.schema import Config
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading import blocks, corpus
from dragon_exp.data.reading.downloads import refuse_downloads
from dragon_exp.data.reading.formats.fields import Piece
from dragon_exp.data.reading.tokenizers import ByteTokenizer
from dragon_exp.errors import UsageError
from tests.support import Run, assert_identical

WAYS = ["-cp theirs", "-cn theirs/config.yaml", "-cp . -cn theirs/config"]
COMMANDS = ["", "-m seed=0,1", "plan", "prepare"]


@pytest.fixture
def theirs(lab, shared_lab, monkeypatch):
    """Changes sections of the config in a copy of a run, which is ./theirs."""
    monkeypatch.chdir(lab.folder)
    folder = shutil.copytree(shared_lab.reference().path, Path("theirs"), symlinks=True)

    def change(**sections):
        config = yaml.safe_load((folder / "config.yaml").read_text())
        for name, keys in sections.items():
            config[name] = config[name] | keys if name in config else keys
        (folder / "config.yaml").write_text(yaml.safe_dump(config))

    return change


@pytest.fixture
def refusal(capsys):
    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words)]) == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def printed(capsys):
    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--cfg", "job"]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("keys", [{"tags": ["${oc.env:SECRET}"]}, {"name": r"\\${oc.env:SECRET}"}])
def test_a_stored_config_reads_no_variable(theirs, refusal, monkeypatch, way, name, keys):
    monkeypatch.setenv("SECRET", "hunter2")
    theirs(run=keys)
    message = refusal(*name.split(), *way.split())
    assert "may read the environment" in message and "hunter2" not in message


def test_its_reader_may_trust_it_or_interpolate_in_an_override(theirs, printed, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    assert printed("-cp", "theirs", "run.name=${oc.env:SECRET}")["run"]["name"] == "hunter2"
    theirs(run={"tags": ["${oc.env:SECRET}"]})
    assert printed("-cp", "theirs", "--trust-code")["run"]["tags"] == ["hunter2"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("removed", ["spec.json", "[!c]*.*", "all but the config"])
def test_stored_code_needs_trust_whatever_is_missing(theirs, refusal, way, removed):
    theirs(callbacks={"x": {"_target_": "no_such_module.Callback"}})
    if removed == "all but the config":
        shutil.rmtree("theirs/checkpoints")
        removed = "[!c]*.*"
    for file in Path("theirs").glob(removed):
        file.unlink()
    assert "run no_such_module.Callback. If you trust it" in refusal(*way.split())


@pytest.mark.parametrize(
    "section", [{"hydra": {"launcher": {"_target_": "no_such.Launcher"}}}, {"defaults": ["more"]}]
)
def test_a_stored_config_brings_no_plugin_or_other_config(theirs, refusal, section):
    theirs(**section)
    assert "which may run code" in refusal("-m", "seed=0,1", "-cp", "theirs")


def test_other_configs_in_a_runs_folder_are_not_composed(theirs, printed):
    Path("theirs/schedule").mkdir()
    Path("theirs/schedule/constant.yaml").write_text("name: constant\nwarmup_steps: 777")
    Path("theirs/_stored.yaml").write_text("seed: 777")
    assert "777" not in str(printed("-cp", "theirs", "schedule=constant")["schedule"])
    assert printed("-cp", "theirs")["seed"] == 0


def test_a_stored_config_that_was_cut_short_is_not_filled_with_defaults(theirs, refusal):
    Path("theirs/config.yaml").write_text("seed: 0\n")
    assert "cut short" in refusal("-cp", "theirs", "run.name=again")


def test_a_users_own_config_needs_no_trust(lab, printed, monkeypatch):
    monkeypatch.setenv("NAME", "mine")
    own = "run: {name: '${oc.env:NAME}'}\nmodel: {_target_: my.Model}"
    (lab.folder / "config.yaml").write_text(own)
    assert printed("-cp", lab.folder)["run"]["name"] == "mine"


@pytest.mark.parametrize("key", ["run.name=run", "run.dir={}/run"])
def test_a_moved_run_continues_where_it_is(lab, shared_lab, capsys, key):
    (lab.folder / "elsewhere").mkdir()
    moved = lab.folder / "elsewhere" / "moved"
    lab.train("trainer.stop_at=5", key.format(lab.folder)).path.rename(moved)
    assert main(["-cp", str(moved), "trainer.stop_at=null"]) == 0
    assert f"has moved from {lab.folder / 'run'} to {moved}" in capsys.readouterr().err
    assert_identical(Run(moved), shared_lab.reference())
    assert not (lab.folder / "run").exists()
    assert main(["-cp", str(moved)]) == 0
    assert "has moved" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "place", [{"root": "{}"}, {"dir": "{}"}, {"name": "{}"}, {"name": "../x", "dir": "theirs"}]
)
def test_a_stored_config_names_no_place_to_write(lab, theirs, printed, place):
    target = str(lab.folder / "target")
    theirs(
        run={key: value.format(target) for key, value in place.items()},
        data={"cache_dir": target},
        logger={"name": "wandb", "entity": None if "../x" in place.values() else "target"},
    )
    config = printed("-cp", "theirs")
    assert "target" not in json.dumps(config) and ".." not in config["run"]["name"]
    run = config["run"]
    assert Path(run["dir"] or Path(run["root"], run["name"])) == lab.folder / "theirs"
    assert (lab.folder / run["root"]).is_relative_to(lab.folder)
    assert printed("-cp", "theirs", "data.cache_dir=mine")["data"]["cache_dir"] == "mine"


@pytest.fixture
def served(corpora):
    """The address of the text on a server of our own, and the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=corpora)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/text.txt", asked
        server.shutdown()


def test_a_stored_url_is_fetched_only_if_the_reader_names_it(
    lab, served, refusal, command, monkeypatch
):
    (url, asked), digest = served, hashlib.sha256(lab.text.read_bytes()).hexdigest()
    source = ["data.path=null", f"data.url={url}", f"data.sha256={digest}"]
    run = lab.train(*source, f"data.cache_dir={lab.folder / 'theirs'}", "trainer.max_steps=1")
    command("export", run.path, "--out", file := lab.folder / "model.safetensors")
    shutil.rmtree(lab.folder / "theirs")
    monkeypatch.setenv("XDG_CACHE_HOME", str(lab.folder / "mine"))
    asked.clear()
    for words in (["eval", file], ["eval", run.path, "--by-position"], ["-cp", run.path]):
        assert f"add data.url={url} to the command" in refusal(*words)
    loss = pytest.approx(run.series("val/loss")[1], rel=1e-5)
    assert command("eval", file, f"data.path={lab.text}")["val/loss"] == loss
    assert command("eval", file, "--data", lab.text)["targets"] == 165
    assert asked == []
    assert command("eval", file, f"data.url={url}")["val/loss"] == loss
    assert command("eval", file)["val/loss"] == loss  # from the reader's cache by now
    assert main(["-cp", str(run.path)]) == 0
    assert asked == ["/text.txt"] and not (lab.folder / "theirs").exists()


@pytest.mark.parametrize("key", ["data.dataset", "data.tokenizer"])
def test_a_stored_hub_name_needs_its_readers_word_or_a_cached_copy(key, tmp_path, monkeypatch):
    config = Config(data=TextConfig(cache_dir=str(tmp_path)))
    assert_download_needs_consent(config, key, tmp_path, monkeypatch)


def assert_download_needs_consent(config, key, tmp_path, monkeypatch):
    """Only the check runs here, and it uses no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    section, name = key.split(".")
    setattr(getattr(config, section), name, "someone/thing")
    with pytest.raises(UsageError, match=f"add {key}=someone/thing"):
        refuse_downloads(config, [], lambda: None)
    refuse_downloads(config, [f"{key}=someone/thing"], lambda: None)

    snapshot = tmp_path / "models--someone--thing" / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for file in ("config.json", "model.safetensors", "tokenizer.json"):
        (snapshot / file).touch()
    if key == "data.dataset":
        monkeypatch.setattr(blocks, "split_documents", lambda *_: [[Piece("text")]])
        corpus.open_split("train", config.data, ByteTokenizer())
    refuse_downloads(config, [], lambda: None)


def test_eval_takes_the_keys_that_its_errors_advise(lab, shared_lab, refusal, command, monkeypatch):
    run, rows = shared_lab.reference().path, lab.folder / "rows.jsonl"
    rows.write_text('{"body": "the dragon hatches"}\n')
    assert "Set data.text_field" in refusal("eval", run, "--data", rows)
    assert command("eval", run, "--data", rows, "data.text_field=body")["targets"] >= 17
    monkeypatch.setenv("XDG_CACHE_HOME", str(rows))
    assert "Set data.cache_dir" in refusal("eval", run)
    for flags in ([], ["--by-position"]):
        assert command("eval", run, f"data.cache_dir={lab.folder}", *flags)["step"] == 12


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.n_layer=2", "eval cannot change model.n_layer"),
        ("data.tokenizer=x", "eval cannot change"),
        ("data=shakespeare", "eval cannot change"),
        ("task.chunk=1", "only to lm_stream"),
        ("data.pth=x", "Did you mean data.path?"),
        ("data.seq_len=0", "at least 1"),
        ("data.path=a --data b", "data.path has no effect beside"),
        ("data.encoding=ascii --encoding ascii", "data.encoding has no effect beside"),
    ],
)
def test_eval_refuses_other_overrides(shared_lab, refusal, words, message):
    assert message in refusal("eval", shared_lab.reference().path, *words.split())


def test_a_trusted_config_may_bring_others(theirs, printed):
    Path("theirs/more.yaml").write_text("seed: 777")
    theirs(defaults=["_self_", "more"])
    assert printed("-cp", "theirs", "--trust-code")["seed"] == 777


@pytest.mark.parametrize("name", ["train.log", "metrics.jsonl"])
def test_a_run_does_not_write_through_a_link(lab, name):
    file, mine = lab.train("trainer.stop_at=1").path / name, lab.folder / "mine.txt"
    mine.write_text("mine\n")
    file.unlink()
    file.symlink_to(mine)
    with pytest.raises(UsageError, match="is a link"):
        lab.train()
    assert mine.read_text() == "mine\n"
