"""The names that W&B rejects. It would do so only once the run had started."""

import os

from dragon_exp.config.schema import Config
from dragon_exp.config.sections import WandbConfig
from dragon_exp.errors import UsageError

LONGEST_TAG = 64
LONGEST_NAME = 128  # of a project or a group
_NOT_IN_A_PROJECT = "/\\#?%:"


def check(config: Config) -> None:
    logger = config.logger
    if not isinstance(logger, WandbConfig) or logger.mode == "disabled":
        return
    inherited = os.environ.get("WANDB_TAGS")
    tags = {"run.tags": config.run.tags, "WANDB_TAGS": inherited.split(",") if inherited else []}
    for key, values in tags.items():
        for tag in values:
            if not 1 <= len(tag) <= LONGEST_TAG:
                raise UsageError(
                    f"{key} has a tag of {len(tag)} characters ({tag!r}), and W&B takes 1 to "
                    f"{LONGEST_TAG}. Change or remove it."
                )
    projects = {"logger.project": logger.project, "WANDB_PROJECT": os.environ.get("WANDB_PROJECT")}
    for key, name in (projects | {"logger.group": logger.group}).items():
        if len(name or "") > LONGEST_NAME:
            raise UsageError(f"{key} is too long for W&B. Use at most {LONGEST_NAME} characters.")
    for key, name in projects.items():
        if set(name or "") & set(_NOT_IN_A_PROJECT):
            raise UsageError(
                f"{key}={name} cannot name a W&B project. Leave out {' '.join(_NOT_IN_A_PROJECT)}, "
                "and give the team as logger.entity."
            )
