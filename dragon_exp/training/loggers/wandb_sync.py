"""Send W&B the rows that it lacks, for runs that are not training."""

from typing import Any

import wandb

from dragon_exp.errors import RunError, UsageError
from dragon_exp.runs.scan import ScannedRun
from dragon_exp.training.loggers.config import WandbConfig
from dragon_exp.training.loggers.wandb_logger import WandbLogger
from dragon_exp.training.loggers.wandb_session import WandbSession

# This machine and this command are not the ones that trained.
_NO_METADATA = {"x_disable_meta": True, "x_disable_stats": True, "disable_git": True}


def sync(run: ScannedRun) -> dict[str, Any]:
    """The run's `url` and how many `steps` were sent, or why it was `skipped`."""
    config = run.config
    if config is None or run.status in ("incomplete", "running"):
        return {"skipped": f"it is {run.status}"}
    if not isinstance(config.logger, WandbConfig) or config.logger.mode == "disabled":
        return {"skipped": "it does not log to W&B"}
    with run.folder.writing():
        logger, session = WandbLogger(config, run.folder), WandbSession(config, run.folder)
        try:
            if not session.is_logged_in():
                raise UsageError("You are not logged in to W&B. Run wandb login.")
            session.start_online(**_NO_METADATA)
            sent = {"url": session.run.url, "steps": logger.catch_up(session)}
            logger.close(run.summary | {"status": run.status})
        except UsageError:
            raise
        except (wandb.Error, ValueError) as error:  # the second is for a setting that it rejects
            raise RunError(f"Cannot send {run.folder.path} to W&B: {error}") from None
        finally:
            session.release()
    if logger.errors:
        raise RunError(f"W&B did not take all of {run.folder.path}. Try again later.")
    return sent
