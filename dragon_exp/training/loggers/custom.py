"""`logger=custom`: any Lightning logger, as a copy of metrics.jsonl."""

import inspect
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger

from dragon_exp.config.instantiate import bind, load_target
from dragon_exp.config.parse import to_dict
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import all_keys
from dragon_exp.errors import RunError, UsageError
from dragon_exp.runs.files import read_json, write_json
from dragon_exp.runs.folder import RunFolder, check_format
from dragon_exp.runs.media import Media
from dragon_exp.runs.rows import Row, is_number, read_rows
from dragon_exp.training.loggers.base import RunLogger
from dragon_exp.training.loggers.config import CustomLoggerConfig

LOGGER_FORMAT = 1


class CustomLogger(RunLogger):
    """For rank 0. It builds the user's logger only in `open`, since that may contact a server.

    A logger that takes a `run_id` continues its log on resume, and logger.json has that id and the
    last step sent. Any other starts a new log at each launch, and gets the earlier rows first.
    """

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self._node = cast(CustomLoggerConfig, config.logger)
        self._progress_file = folder.path / "logger.json"
        self._logger: Logger | None = None
        self._logged = -1
        target, _ = load_target(self._node, "logger")
        if isinstance(target, type):
            self._check_class(target)
        self._offered: dict[str, Any] = {"run_name": config.run.name}
        bind(self._node, "logger", save_dir=folder.path, **self._offered)
        parameters = inspect.signature(target).parameters
        self._continues = "run_id" in parameters
        # A default, such as MLflow's ./mlruns, is a store that several runs share.
        if "save_dir" in parameters and parameters["save_dir"].default is inspect.Parameter.empty:
            self._offered["save_dir"] = str(folder.path)

    def _check_class(self, cls: type) -> None:
        if not issubclass(cls, Logger):
            raise UsageError(
                f"logger._target_={self._node._target_} is not a lightning.pytorch.loggers.Logger."
            )

    @property
    def for_callbacks(self) -> Logger:
        assert self._logger is not None
        return self._logger

    def open(self) -> None:
        run_id, self._logged = self._progress()
        try:
            logger = bind(self._node, "logger", run_id=run_id, **self._offered)()
            self._check_class(type(logger))
            getattr(logger, "experiment", None)  # a logger connects when this is first read
        except Exception as error:
            advice = f" To start a new log, remove {self._progress_file}." if run_id else ""
            raise RunError(f"Cannot start {self._node._target_}: {error}{advice}") from error
        self._logger = logger
        if run_id is None:  # MLflow lets no value change, and trainer.max_steps may
            logger.log_hyperparams(all_keys(self.config))
            self._write_progress()
        for row in read_rows(self.folder.metrics_file):
            self._send(row["step"], row)
        self._write_progress()

    def _progress(self) -> tuple[str | None, int]:
        """The log to continue and its last step, unless the logger's keys have changed."""
        with suppress(OSError, ValueError):
            match read_json(self._progress_file):
                case {
                    "logger_format": version,
                    "logger": keys,
                    "run_id": str(run_id),
                    "step": step,
                }:
                    check_format(self._progress_file, version, LOGGER_FORMAT)
                    if keys == to_dict(self._node):
                        return run_id, step
        return None, -1

    def _write_progress(self) -> None:
        self.for_callbacks.save()
        if self._continues:
            where = {"logger": to_dict(self._node), "run_id": self.for_callbacks.version}
            progress = {"logger_format": LOGGER_FORMAT, **where, "step": self._logged}
            write_json(self._progress_file, progress)

    def log_step(
        self,
        step: int,
        row: Mapping[str, Any],
        samples: Sequence[Row],
        media: Mapping[str, Media] | None = None,
    ) -> None:
        """Lightning's loggers share no way to take samples and pictures."""
        if row:
            self._send(step, row)
            self._write_progress()

    def _send(self, step: int, row: Mapping[str, Any]) -> None:
        if step > self._logged:
            numbers = {name: x for name, x in row.items() if name != "step" and is_number(x)}
            if isinstance(self._logger, MLFlowLogger):
                numbers = {_unnested(name, numbers): x for name, x in numbers.items()}
            self.for_callbacks.log_metrics(numbers, step)
            self._logged = step

    def close(self, summary: Mapping[str, Any]) -> None:
        """The Trainer finalizes the logger, but a run may fail before there is a Trainer."""
        has_failed = summary["status"] == "failed"
        if self._logger is not None and has_failed:
            with suppress(Exception):  # it may be what failed
                self._logger.finalize("failed")
        if isinstance(self._logger, WandbLogger):  # or a sweep's next job would reuse its run
            self._logger.experiment.finish(int(has_failed))


def _unnested(name: str, names: Container[str]) -> str:
    """In MLflow's file store a name is a path, so train/lr and train/lr/embed cannot both exist."""
    parent, _, last = name.rpartition("/")
    return f"{parent}.{last}" if parent in names else name
