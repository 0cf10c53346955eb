"""A value in a config file means what it does on the command line."""

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.config.compose import CONF, SWEEPS, Sources, compose_with_hydra, escaped
from dragon_exp.config.parse import to_dict
from dragon_exp.config.schema import Config
from dragon_exp.config.yaml_files import read_yaml
from dragon_exp.launch.check_config import check_config
from dragon_exp.launch.compose_config import compose_config
from dragon_exp.runs.folder import RunFolder, to_yaml

HEAD = "defaults: [config, _self_]\n"


def config(*overrides, **sources):
    return check_config(
        compose_config(overrides, Sources(**{k: str(v) for k, v in sources.items()}))
    )


def from_file(folder, text, encoding="utf-8"):
    (folder / "mine.yaml").write_bytes((HEAD + text).encode(encoding))
    return config(config_name=folder / "mine.yaml")


def nested(key, value):
    *sections, name = key.split(".")
    lines = [f"{'  ' * depth}{section}:" for depth, section in enumerate(sections)]
    return "\n".join([*lines, f"{'  ' * len(sections)}{name}: {value}\n"])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1:12:00:00", 129_600), ("12:00:00", 43_200), ("1:30", 90), ("1e3", 1000), ("0100", 100)],
)
def test_durations(tmp_path, text, seconds):
    written = from_file(tmp_path, nested("trainer.max_time", text))
    assert written.trainer.max_seconds == seconds
    assert config(f"trainer.max_time={text}").trainer.max_seconds == seconds


@pytest.mark.parametrize(
    "override",
    [
        *(f"run.name={x}" for x in ("1.10", "no", "007", "2024_01", "1e3", "12:30", "2026-01-02")),
        "run.tags=[on, 0x10, 1.0]",
        "data.separator==",
        "callbacks.samples.prompt=Yes",
        "groups.on.match=embed",
        "groups.1.match=embed",
        "optimizer.lr=.5e-3",
        "optimizer.lr=.5e1",
        "trainer.max_steps=1_000",
    ],
)
def test_a_file_agrees_with_the_command_line(tmp_path, override):
    assert from_file(tmp_path, nested(*override.split("=", 1))) == config(override)


def test_so_do_a_groups_file_an_experiment_and_a_sweeps_parameters(tmp_path):
    files = {
        "data/own.yaml": "defaults: [text]\ntext_field: 1.10\n",
        "experiment/own.yaml": "# @package _global_\ntrainer: {max_time: 1:12:00:00}\n",
        "grid.yaml": HEAD + "hydra: {sweeper: {params: {data.path: 007, data.val_path: null}}}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig")  # the mark hid `@package`
    typed = config("data=own", "experiment=own", config_dir=tmp_path)
    assert (typed.data.text_field, typed.trainer.max_seconds) == ("1.10", 129_600)
    grid = compose_with_hydra([], Sources(config_name=str(tmp_path / "grid"), multirun=True))
    assert grid.hydra.sweeper.params == {"data.path": "007", "data.val_path": "null"}


def test_yamls_other_forms_keep_their_meaning(tmp_path):
    text = """
seed: 007
trainer: {compile: yes, max_steps: 0x10}
optimizer: {lr: &rate 1.10}
run: {name: *rate, root: !!python/object/apply:pathlib.PosixPath [a, b]}
groups: {a: &shared {match: 12}, b: {<<: *shared, lr_scale: 2}}
callbacks: {own: {_target_: my.Callback, prompt: 1.10, at: 12:30}}
"""
    typed = from_file(tmp_path, text)
    assert (typed.seed, typed.trainer.compile, typed.trainer.max_steps) == (7, True, 16)
    assert (typed.optimizer.lr, typed.run.name, typed.run.root) == (1.1, "1.10", "a/b")
    assert (typed.groups["b"].match, typed.groups["b"].lr_scale) == ("12", 2)
    assert typed.callbacks["own"].arguments == {"prompt": 1.1, "at": "12:30"}


def test_the_ready_files_read_as_omegaconf_reads_them():
    for file in [*CONF.rglob("*.yaml"), *SWEEPS.glob("*.yaml")]:
        assert read_yaml(file) == OmegaConf.to_container(OmegaConf.load(file)), file


@given(st.text("019:._e-=~no\udcff\n ", max_size=6))
def test_what_a_run_writes_is_read_back(tmp_path, text):
    written = Config()
    written.data.path = text
    (tmp_path / "config.yaml").write_text(to_yaml(written), encoding="utf-8")
    assert read_yaml(tmp_path / "config.yaml") == escaped(to_dict(written))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    assert from_file(tmp_path, "run:\r\n  name: été\r\n", encoding).run.name == "été"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 010", "seed must be a whole number, not '010'"),
        (b"trainer: {max_steps: 1:00}", "must be a whole number, not '1:00'"),
        (b"seed: 1\nseed: 2", "mine.yaml, line 2: seed is given twice"),
        (b"run:\n\tname: a", "mine.yaml, line 2"),
        (b"run: {name: \xe9}", "mine.yaml is not UTF-8"),
        (b"seed: \0", "Cannot read"),
        (b"seed: &a [*a]", "Cannot read"),
        (b"seed: !!python/name:os.getcwd", "mine.yaml, line 1"),
        (b"seed: !!set {a}", "set"),
        (b"5", "mine.yaml is one value"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, capsys, content, message):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert main(["-cn", str(tmp_path / "mine.yaml"), "--cfg", "job"]) == 2
    assert message in capsys.readouterr().err.partition("\n")[0]


def test_a_runs_edited_config_is_read_likewise(tmp_path):
    (tmp_path / "config.yaml").write_text("optimizer: {lr: 1e-3}\ntrainer: {max_time: 1:12:00:00}")
    stored = RunFolder(tmp_path).config()
    assert (stored.optimizer.lr, stored.trainer.max_seconds) == (0.001, 129_600)
    (tmp_path / "config.yaml").write_text("")
    with pytest.raises(UsageError, match="is empty"):
        RunFolder(tmp_path).config()


def test_another_ending_is_named_as_the_cause(tmp_path):
    (tmp_path / "mine.yml").write_text(HEAD)
    with pytest.raises(UsageError, match=r"end in \.yaml\. Rename .*mine\.yml"):
        config(config_name=tmp_path / "mine.yml")


def test_a_callers_own_hydra_application_keeps_its_reader(tmp_path):
    (tmp_path / "theirs.yaml").write_text("at: 1:30")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        with pytest.raises(UsageError):
            config("model=none")
        assert compose("theirs") == yaml.safe_load("at: 1:30") == {"at": 90}


def test_a_file_is_found_by_its_whole_path_beside_a_config_dir(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\nseed: 7\n")
    assert main(["-cn", str(tmp_path / "mine.yaml"), "-cd", str(tmp_path), "--cfg", "job"]) == 0
    assert "seed: 7" in capsys.readouterr().out
