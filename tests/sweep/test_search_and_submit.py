"""Sweeps that Optuna steers, or that submitit runs."""

import math
import os
import re
import sys

import optuna
import pytest
import yaml

from dragon_exp.cli import main
from dragon_exp.runs.folder import RunFolder
from tests.own_code import fault
from tests.support import assert_identical
from tests.sweep.support import jobs_in, launches, statuses, sweep


def test_a_search_follows_optuna_past_a_diverged_trial_and_repeats_nothing(lab):
    space = ["optimizer=sgd", "optimizer.weight_decay=0", "optimizer.clip_norm=null"]
    space += ["optimizer.lr=tag(log,interval(1e-3,1e25))", "trainer.max_steps=4"]
    space += ["hydra.sweeper.n_trials=7", "hydra.sweeper.sampler.n_startup_trials=5"]
    space += ["hydra.sweeper.sampler.seed=1"]
    assert sweep(lab, *space, flags=["-cn", "optuna"]) == 1
    jobs = jobs_in(lab.folder / "sweep").values()
    assert len(jobs) == 7 and {run.summary["status"] for run in jobs} == {"finished", "failed"}
    losses = {
        RunFolder(run.path).config().optimizer.lr: (
            run.summary["best"]["val/loss"] if run.summary["status"] == "finished" else math.inf
        )
        for run in jobs
    }

    # Optuna by itself, told the same losses, asks for the same points.
    sampler = optuna.samplers.TPESampler(seed=1, n_startup_trials=5, multivariate=False)
    study = optuna.create_study(sampler=sampler)
    study.optimize(lambda trial: losses[trial.suggest_float("lr", 1e-3, 1e25, log=True)], 7)
    found = yaml.safe_load((lab.folder / "sweep" / "optimization_results.yaml").read_text())
    assert found["best_params"] == {"optimizer.lr": study.best_params["lr"]}

    assert sweep(lab, *space, flags=["-cn", "optuna"]) == 1
    jobs = jobs_in(lab.folder / "sweep").values()
    assert len(jobs) == 7
    assert {launches(run) for run in jobs if run.summary["status"] == "finished"} == {1}


def test_a_search_goes_on_past_values_that_do_not_fit(lab, capsys):
    space = ["model.n_neurons=70,64", "hydra/sweeper=optuna", "hydra/sweeper/sampler=random"]
    trials = ["hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.seed=1"]
    storage = f"sqlite:///{lab.folder}/study.db"
    trials += [f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=s"]
    assert sweep(lab, *space, *trials, "trainer.max_steps=2") == 1
    study = optuna.load_study(study_name="s", storage=storage)
    assert (len(study.trials), study.best_params) == (6, {"model.n_neurons": 64})
    assert statuses(lab.folder / "sweep") == {"n_neurons=64": "finished"}
    assert re.search(r"n_neurons=70 +failed", capsys.readouterr().out)


@pytest.mark.slow
def test_submitit_requeues_a_signalled_job_and_outlives_a_killed_one(lab, shared_lab, capsys):
    folder = lab.folder / "a b,c=d"
    local = ["hydra/launcher=submitit_local", f"run.dir={folder}"]
    assert sweep(lab, *local, *fault("SIGKILL,SIGUSR2", 6)) == 1
    assert statuses(folder) == {"what=SIGKILL": "failed", "what=SIGUSR2": "finished"}
    assert re.search("what=SIGKILL failed: Job .* without a result", capsys.readouterr().err)
    requeued = jobs_in(folder)["what=SIGUSR2"]
    assert "Continuing from step 6" in (requeued.path / "train.log").read_text()
    assert_identical(requeued, shared_lab.reference())


# Stand-ins for SLURM's programs, which run the submitted script on this machine.
SLURM = {
    "sbatch": """cp "$1" "$here/script"; echo RUNNING > "$here/state"
        (SLURM_JOB_ID=7 bash "$here/script"; echo COMPLETED > "$here/state") &> "$here/log" &
        echo Submitted batch job 7""",
    "srun": f'while [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"',
    "sacct": """echo 'JobID|State|NodeList'; echo "7|$(cat "$here/state")|here" """,
}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
@pytest.mark.slow
def test_the_slurm_sweep_submits_what_its_file_asks_for(lab, shared_lab, monkeypatch):
    programs = lab.folder / "bin"
    programs.mkdir()
    for name, script in SLURM.items():
        (programs / name).write_text(f'#!/bin/bash\nhere="$(dirname "$0")"\n{script}\n')
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    overrides = lab.overrides("seed=0", "hydra.launcher.partition=gpu", name="sweep")
    assert main(["-m", "-cn", "slurm", *overrides]) == 0
    asked = re.findall("#SBATCH (.*)", (programs / "script").read_text())
    assert {"--partition=gpu", "--gpus-per-node=1", "--signal=USR2@120", "--time=240"} <= set(asked)
    assert_identical(jobs_in(lab.folder / "sweep")["job"], shared_lab.reference())
