"""`logger=custom`, with Lightning's own loggers and their real stores."""

import csv

import pytest

from dragon_exp import RunError, UsageError
from tests.own_code import fault
from tests.training.loggers.own_logging import own

MONITOR = "callbacks.lr._target_=lightning.pytorch.callbacks.LearningRateMonitor"


def logger(name, /, **keys):
    target = name if "." in name else f"lightning.pytorch.loggers.{name}"
    more = [f"++logger.{key}={value}" for key, value in keys.items()]
    return ["logger=custom", f"logger._target_={target}", *more]


def column(file, name):
    with file.open(newline="") as lines:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(lines) if row[name]]


def test_each_launch_gives_csv_a_whole_log(lab):
    lab.train(*logger("CSVLogger"), "trainer.stop_at=5")
    run = lab.train(*logger("CSVLogger"), own("Steps"))
    first, second = sorted(run.path.glob("lightning_logs/version_*"))
    assert column(first / "metrics.csv", "train/loss") == list(run.series("train/loss").items())[:5]
    for name in ("train/loss", "val/loss"):
        assert column(second / "metrics.csv", name) == list(run.series(name).items())
    assert column(second / "metrics.csv", "before") == [(step, step) for step in range(5, 12)]
    assert "optimizer.lr: 0.01" in (second / "hparams.yaml").read_text()


@pytest.mark.slow
def test_csv_with_a_fixed_version_has_each_step_once_after_a_failure(lab):
    chosen = logger("CSVLogger", save_dir=lab.folder / "logs", name="mine", version=0)
    with pytest.raises(RunError, match="planted"):
        lab.train(*chosen, "checkpoint.every=4", *fault("raise", 7))
    run = lab.train(*chosen)
    file = lab.folder / "logs" / "mine" / "version_0" / "metrics.csv"
    assert column(file, "train/loss") == list(run.series("train/loss").items())


@pytest.fixture(params=["file", pytest.param("sqlite", marks=pytest.mark.slow)])
def store(request, lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uris = {"file": f"file:{lab.folder}/mlruns", "sqlite": f"sqlite:///{lab.folder}/mlflow.db"}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uris[request.param])  # MLflow would leave it set
    return uris[request.param]


def test_mlflow_continues_its_run_and_has_each_step_once(lab, store):
    from mlflow import MlflowClient

    chosen = [*logger("MLFlowLogger", tracking_uri=store), "trainer.log_every=2"]
    chosen += ["groups.embed.lr_scale=0.5"]
    with pytest.raises(RunError, match="planted"):
        lab.train(*chosen, "checkpoint.every=4", *fault("raise", 7))
    client = MlflowClient(store)
    experiment = client.get_experiment_by_name("lightning_logs").experiment_id
    assert [each.info.status for each in client.search_runs([experiment])] == ["FAILED"]
    run = lab.train(*chosen, MONITOR, "trainer.max_steps=14")
    [logged] = client.search_runs([experiment])
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", "run")
    assert logged.data.params["optimizer.lr"] == "0.01"

    def history(name):
        return sorted(
            (x.step, x.value) for x in client.get_metric_history(logged.info.run_id, name)
        )

    for name in ("train/loss", "val/loss"):
        assert history(name) == list(run.series(name).items())
    rates = run.series("train/lr/embed")
    assert history("train/lr.embed") == list(rates.items())
    assert history("lr-AdamW/embed") == [(step - 1, rates[step]) for step in range(6, 15, 2)]

    progress = run.path / "logger.json"
    progress.write_text(progress.read_text().replace(logged.info.run_id, "0" * 32))
    with pytest.raises(RunError, match=r"Cannot start .*not found.* remove .*logger.json"):
        lab.train(*chosen, "trainer.max_steps=15")
    progress.unlink()
    lab.train(*chosen, "trainer.max_steps=15")
    assert len(client.search_runs([experiment])) == 2


@pytest.mark.slow
def test_lightnings_wandb_logger_gives_each_job_a_run_of_its_own(lab):
    for name in ("first", "second"):
        lab.train(*logger("WandbLogger", save_dir=lab.folder), "trainer.max_steps=1", name=name)
    assert len(list(lab.folder.glob("wandb/offline-run-*"))) == 2


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (["logger=custom"], r"logger._target_=my_package.MyClass"),
        (["logger=[tensorboard,wandb]"], "several loggers"),
        (logger("Missing"), "Cannot load logger._target_"),
        (logger("torch.nn.Identity"), "is not a lightning.pytorch.loggers.Logger"),
        (logger("CSVLogger", nmae="x"), "unexpected keyword argument 'nmae'"),
        (logger("MLFlowLogger", log_model=True), "upload the file that `export` writes"),
        (logger("MLFlowLogger", tracking_uri="'http://me:word@127.0.0.1'"), "has a password"),
        (logger("CometLogger", api_key="word"), "would be stored with the run"),
    ],
)
def test_a_logger_that_cannot_work_is_refused(lab, chosen, message):
    with pytest.raises(UsageError, match=message):
        lab.train(*chosen)
    assert not (lab.folder / "run").exists()
