"""Our sweeper and launcher groups do what those of Hydra's plug-ins did. Nothing trains here."""

import copy
import math
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from dragon_exp.cli import main
from dragon_exp.config.compose import Sources, _own_hydra_groups
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.sweep.multirun import read_sweep
from dragon_exp.sweep.search import search


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def proposed(*overrides, file="config"):
    """The points of a search, each as one line of overrides."""
    sources = Sources(config_name=file, multirun=True)
    config, _, axes = read_sweep(["hydra/sweeper=optuna", *overrides], sources)
    config.hydra.sweep.dir, points = ".", []

    def evaluate(batch):
        points.extend(" ".join(point) for point in batch)
        return [10.0 + len(points)] * len(batch)

    search(config, axes, evaluate)
    return points


def values(point):
    """Without the last digits of a float, which may depend on the machine."""
    texts = [override.partition("=")[2] for override in point.replace("a b", "a_b").split()]
    return " ".join(text[:10] for text in texts)


EVERY_KIND = [
    *("optimizer=adamw,muon", "optimizer.lr=tag(log,interval(1e-4,1e-1))"),
    *("optimizer.weight_decay=interval(0.0,0.2)", "seed=range(0,10,2)"),
    *("data.batch_size=int(interval(1,9))", "model.dropout=range(0,0.5,0.1)"),
    *("trainer.max_steps=tag(log,int(interval(1,900)))", "data.path=a b,c"),
    *("data.seq_len=shuffle(range(1,2))", "optimizer.clip_norm=null,1.0"),
]


# Here and below, the expected points are those that commit 0a8e807 proposed with Optuna 2.10.1.
@pytest.mark.parametrize("sampler", ["tpe", "motpe", "random", "nsgaii", "cmaes"])
def test_a_sampler_draws_its_random_trials_as_released(sampler):
    points = proposed(f"hydra/sweeper/sampler={sampler}", "hydra.sweeper.n_trials=11", *EVERY_KIND)
    assert len(points) == 11
    assert values(points[1]) == "muon 0.00016334 0.01742585 0 8 0.4 340 'a_b' 1 1.0"
    if sampler != "cmaes":  # only its first batch is random
        assert values(points[9]) == "muon 0.00219470 0.16928173 8 3 0.4 10 'a_b' 1 null"


def test_the_grid_sampler_visits_each_point_once():
    points = proposed("hydra/sweeper/sampler=grid", "seed=range(0,2)", "optimizer=adamw,muon")
    assert sorted(map(values, points)) == ["0 adamw", "0 muon", "1 adamw", "1 muon"]
    points = proposed("hydra/sweeper/sampler=grid", "seed=range(0,5,2)")
    assert sorted(map(values, points)) == ["0", "2", "4"]


def test_the_older_form_of_a_search_space():
    Path("mine.yaml").write_text("""
        defaults: [config, _self_]
        hydra:
          sweeper:
            search_space:
              optimizer.lr: {type: float, low: 1e-4, high: 1e-1, log: true}
              optimizer.weight_decay: {type: float, low: 0, high: 1, step: 0.25}
              seed: {type: int, low: 0, high: 10, step: 2}
              optimizer: {type: categorical, choices: [adamw, muon]}""")
    assert values(proposed("hydra.sweeper.n_trials=2", file="mine")[1]) == "0.00866327 0.5 10 adamw"


def suggest_more(config, trial):
    trial.suggest_float("optimizer.weight_decay", 0, trial.params["optimizer.lr"])
    trial.suggest_int("seed", 0, config.trainer.max_steps)


def test_a_custom_search_space_and_keys_from_the_environment(monkeypatch):
    monkeypatch.setenv("TRIALS", "2")
    monkeypatch.setenv("SEED", "0")
    points = proposed(
        "optimizer.lr=interval(0.1,0.2)",
        f"hydra.sweeper.custom_search_space={__name__}.suggest_more",
        "hydra.sweeper.n_trials=${oc.env:TRIALS}",
        "hydra.sweeper.sampler.seed=${oc.env:SEED}",
    )
    assert len(points) == 2 and values(points[1]) == "0.15448831 0.06544971 323"


@pytest.mark.parametrize("name", ["submitit_slurm", "mine"])
def test_a_users_launcher_gets_the_keys_that_it_leaves_out(name):
    Path("own/hydra/launcher").mkdir(parents=True)
    extends = "defaults: [submitit_slurm]\n" if name == "mine" else ""
    Path(f"own/hydra/launcher/{name}.yaml").write_text(f"{extends}timeout_min: 5")
    config, _, _ = read_sweep([f"hydra/launcher={name}"], Sources("own", multirun=True))
    launcher = config.hydra.launcher
    assert (launcher.timeout_min, launcher.nodes, launcher.signal_delay_s) == (5, 1, 120)
    assert launcher._target_.endswith("SlurmLauncher")


def test_the_configs_of_installed_plugins_are_ignored_and_kept(monkeypatch):
    """The plug-ins need Optuna 2, so this stores what they store when Hydra imports them."""
    Plugins.instance()  # stores Hydra's own sweeper and launcher, once
    store = ConfigStore.instance()
    monkeypatch.setitem(store.repo, "hydra", copy.deepcopy(store.repo["hydra"]))
    store.store("optuna", {"defaults": [{"sampler": "tpe"}], "n_trials": 1}, "hydra/sweeper")
    store.store("tpe", {"removed": True}, "hydra/sweeper/sampler")
    _own_hydra_groups.cache_clear()
    assert len(proposed("seed=0,1")) == 20
    assert store.load("hydra/sweeper/sampler/tpe.yaml").node == {"removed": True}


def dump(file):
    with closing(sqlite3.connect(file)) as database:
        return list(database.iterdump())


def test_a_study_of_optuna_2_is_upgraded_and_continues():
    with closing(sqlite3.connect("study.db")) as database:
        database.executescript(Path(__file__).with_name("optuna_2_study.sql").read_text())
    before = dump("study.db")
    space = ["optimizer.lr=tag(log,interval(1e-3,1e25))", "seed=range(0,4)", "model.dropout=0,0.1"]
    study = ["storage=sqlite:///study.db", "study_name=s", "n_trials=2"]
    study += ["sampler.n_startup_trials=2"]  # so the sampler reads the stored trials
    assert len(proposed(*space, *(f"hydra.sweeper.{key}" for key in study))) == 2
    trials = optuna.load_study(study_name="s", storage="sqlite:///study.db").trials
    losses = [math.inf, 4.366124, math.inf, 219.467922, math.inf, 12, 12]
    assert [trial.value for trial in trials] == pytest.approx(losses)
    best = {"optimizer.lr": 12.857749, "seed": 0, "model.dropout": 0.1}
    assert trials[1].params == pytest.approx(best)
    assert "best_value: 4.366" in Path("optimization_results.yaml").read_text()
    assert dump("study.db.before-upgrade") == before
    assert not log.disabled


def test_a_study_of_a_newer_optuna_is_refused():
    storage = "hydra.sweeper.storage=sqlite:///study.db"
    proposed("seed=0,1", storage, "hydra.sweeper.n_trials=1")
    with closing(sqlite3.connect("study.db")) as database:
        database.executescript("UPDATE alembic_version SET version_num = 'v99'")
    with pytest.raises(UsageError, match="try updating optuna"):
        proposed("seed=0,1", storage)


REFUSED = {
    "-cn optuna hydra.sweeper.n_trials=many": "hydra.sweeper.n_trials must be of type integer",
    "-cn optuna hydra.sweeper.n_jobs=null": "must be at least 1",
    "-cn optuna +hydra.sweeper.n_trails=1": "Did you mean n_trials?",
    "-cn optuna hydra.sweeper.max_failure_rate=0.5": "no failed trial ends a search",
    "-cn optuna hydra.sweeper.sampler.consider_prior=false": "Optuna now ignores it",
    "-cn optuna +hydra.sweeper.sampler.sede=1": "unexpected keyword argument 'sede'",
    "-cn optuna hydra.sweeper.sampler=null": "has no _target_",
    "-cn optuna hydra.sweeper.search_space={seed:{type:word}}": "int, float or categorical",
    "-cn optuna hydra.sweeper.storage={_target_:no.Storage}": "Cannot use hydra.sweeper.storage",
    "hydra/sweeper=optuna hydra/sweeper/sampler=grid seed=interval(0,1)": "grid cannot cover seed",
    "hydra/launcher=submitit_local +hydra.launcher.partiton=a": "Unknown argument 'partiton'",
    "hydra/launcher=submitit_local hydra.launcher.submitit_folder=null": "must name a folder",
    "hydra/launcher=submitit_local hydra.launcher._target_=Other": "is not supported",
    "-cn slurm hydra.launcher.nodes=two": "hydra.launcher.nodes must be of type integer",
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_key_starts_nothing(case, capsys):
    assert main(["-m", *case.split()]) == 2
    assert REFUSED[case] in capsys.readouterr().err
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("sweep, extra", [("optuna", "optuna"), ("slurm", "submitit")])
def test_a_missing_extra_is_named(sweep, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, "dragon_exp.sweep.optuna_search", raising=False)
    assert main(["-m", "-cn", sweep]) == 2
    assert f"pip install '.[{extra}]'" in capsys.readouterr().err
