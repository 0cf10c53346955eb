"""The keys of each logger."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import execution
from dragon_exp.config.schema import Config, LoggerConfig
from dragon_exp.errors import UsageError
from dragon_exp.runs.folder import agent_run

LONGEST_TAG = 64
LONGEST_NAME = 128  # of a project or a group
_NOT_IN_A_PROJECT = "/\\#?%:"


@dataclass
class WandbConfig(LoggerConfig):
    name: str = "wandb"
    project: str | None = execution(None, "W&B project; null is WANDB_PROJECT or `dragon_exp`.")
    entity: str | None = execution(None, "W&B team or user.")
    group: str | None = execution(None, "W&B group; null is the name of the sweep or bundle.")
    mode: Literal["auto", "online", "offline", "disabled"] = execution(
        "auto", "`auto` is WANDB_MODE if set, else online when logged in, else offline."
    )
    log_model: bool = execution(False, "Log a finished run's best checkpoint as an artifact.")

    implementation = "dragon_exp.training.loggers.wandb_logger.WandbLogger"
    preload = ("wandb",)
    plays_avi = False

    def join_group(self, name: str) -> None:
        self.group = self.group or name

    def check(self, config: Config) -> None:
        if self.mode != "disabled":
            self._check_names(config)
        if self.log_model and not config.checkpoint.keep_best:
            raise UsageError(
                "logger.log_model needs a best checkpoint. Set checkpoint.keep_best=1."
            )
        for key in ("project", "entity") if agent_run() else ():
            if getattr(self, key) not in (None, os.environ.get(f"WANDB_{key.upper()}")):
                raise UsageError(f"`wandb agent` decides the {key}. Remove logger.{key}.")

    def _check_names(self, config: Config) -> None:
        """W&B would reject these only once the run had started."""
        inherited = os.environ.get("WANDB_TAGS")
        tags = {
            "run.tags": config.run.tags,
            "WANDB_TAGS": inherited.split(",") if inherited else [],
        }
        for key, values in tags.items():
            for tag in values:
                if not 1 <= len(tag) <= LONGEST_TAG:
                    raise UsageError(
                        f"{key} has a tag of {len(tag)} characters ({tag!r}), and W&B takes 1 to "
                        f"{LONGEST_TAG}. Change or remove it."
                    )
        projects = {
            "logger.project": self.project,
            "WANDB_PROJECT": os.environ.get("WANDB_PROJECT"),
        }
        for key, name in (projects | {"logger.group": self.group}).items():
            if len(name or "") > LONGEST_NAME:
                raise UsageError(
                    f"{key} is too long for W&B. Use at most {LONGEST_NAME} characters."
                )
        for key, name in projects.items():
            if set(name or "") & set(_NOT_IN_A_PROJECT):
                raise UsageError(
                    f"{key}={name} cannot name a W&B project. Leave out "
                    f"{' '.join(_NOT_IN_A_PROJECT)}, and give the team as logger.entity."
                )


@dataclass
class TensorBoardConfig(LoggerConfig):
    name: str = "tensorboard"

    implementation = "dragon_exp.training.loggers.tensorboard.TensorBoardRunLogger"


@dataclass
class NoLoggerConfig(LoggerConfig):
    name: str = "none"


@dataclass
class CustomLoggerConfig(Custom, LoggerConfig):
    implementation = "dragon_exp.training.loggers.custom.CustomLogger"

    def check(self, config: Config) -> None:
        if self.arguments.get("log_model"):
            raise UsageError(
                "logger.log_model uploads the files of Lightning's ModelCheckpoint, and a run has "
                "none. Remove it, and upload the file that `export` writes."
            )
        for key, value in self.arguments.items():
            if isinstance(value, str) and re.match(r"[\w+]+://[^/:@]*:[^/]+@", value):
                raise UsageError(
                    f"logger.{key} has a password, which would be stored with the run. Give it in "
                    "the environment, as in MLFLOW_TRACKING_URI."
                )


CHOICES = [WandbConfig, TensorBoardConfig, NoLoggerConfig, CustomLoggerConfig]
