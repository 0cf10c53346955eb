"""One launch's W&B run: logging in, starting it online or offline, and finishing it."""

import os
import secrets
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import wandb

from dragon_exp.config.schema import Config
from dragon_exp.runs.checkpoints import Checkpoint, without_carried
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder, agent_run
from dragon_exp.training.loggers.config import WandbConfig
from dragon_exp.training.loggers.wandb_folder import WandbFolder, sync_command
from dragon_exp.training.loggers.wandb_identity import identity

_TIMEOUT_SECONDS = 30
_SLOWEST_UPLOAD = 1e6  # bytes a second


class WandbSession:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self.options = cast(WandbConfig, config.logger)
        self.files = WandbFolder(folder)
        self.run: Any = None
        self._is_only_run = wandb.run is None  # a notebook may have a W&B run of its own

    def start(self) -> None:
        """Online if that is wanted and possible, otherwise offline. `run` is None if disabled."""
        mode: str = self.options.mode
        if mode == "auto":  # from the environment and W&B's own files
            quiet = wandb.Settings(silent=True) if self._is_only_run else None
            preferred = wandb.setup(quiet).settings.mode
            mode = preferred if preferred in ("offline", "dryrun", "disabled") else mode
        if mode in ("auto", "online"):
            try:
                if self.is_logged_in():
                    return self.start_online()
                if mode == "online":
                    log.warning("You are not logged in to W&B (wandb login). Logging offline.")
            except wandb.Error as error:
                reason = str(error).partition("\nConsider")[0]  # advice on `wandb.init`
                log.warning(f"W&B cannot be reached ({reason}). Logging offline.")
                self.release()
        if mode != "disabled":
            self._init("offline", identity(self.config, self.folder, self.files.address))

    def is_logged_in(self) -> bool:
        """`wandb.login` alone would say no beside an active run, or under WANDB_MODE=offline."""
        if wandb.run is not None:
            return not (wandb.run.offline or wandb.run.disabled)
        wandb.setup(wandb.Settings(mode="online", silent=True))
        return wandb.login(prompt=False, verify=False)

    def start_online(self, **settings: Any) -> None:
        arguments = identity(self.config, self.folder, self.files.address)
        try:
            self._init("online", arguments, **settings)
        except wandb.Error as error:
            if "previously created and deleted" not in str(error) or agent_run():
                raise
            log.warning(f"W&B's run {arguments['id']} was deleted. A new one gets every row.")
            self.release()
            self._init("online", arguments | {"id": secrets.token_hex(6)}, **settings)
        log.info(f"W&B: {self.run.url}")

    def _init(self, mode: Any, arguments: dict[str, Any], **settings: Any) -> None:
        if mode == "offline":
            self.files.drop_unfinished(arguments.get("id") or os.environ["WANDB_RUN_ID"])
        for name in ("init_timeout", "finish_timeout"):
            if f"WANDB_{name.upper()}" not in os.environ:
                settings[name] = _TIMEOUT_SECONDS
        self.run = wandb.init(
            **arguments,
            allow_val_change=True,
            dir=self.folder.path,
            mode=mode,
            resume="allow",  # offline too, or `wandb sync` writes each segment over the last
            reinit="default" if self._is_only_run else "create_new",
            settings=wandb.Settings(
                silent=True, console="off", finish_timeout_raises=True, **settings
            ),
        )
        self.files.begin(self.run)
        self.run.summary.update({"status": "running", "stop_reason": None})

    def log_best_checkpoint(self) -> None:
        best = Checkpoint((self.folder.checkpoints / "best").resolve())
        about = {"step": best.step, "val/loss": best.manifest["val_loss"]}
        artifact = wandb.Artifact(f"model-{self.run.id}", "model", metadata=about)
        with without_carried(best) as folder:
            artifact.add_dir(str(folder))
        self.run.log_artifact(artifact, aliases=["best"])
        if not self.run.offline:  # an upload may take longer than `finish` waits
            seconds = self.run.settings.finish_timeout
            artifact.wait(seconds + artifact.size / _SLOWEST_UPLOAD if seconds else None)

    def finish(self, summary: Mapping[str, Any], last_step: int) -> None:
        """End the W&B run. A run that saved and stopped exits with 0, or W&B shows it as failed."""
        segment, offline = Path(self.run.dir).parent, self.run.offline
        best = {f"best/{key}": value for key, value in summary.get("best", {}).items()}
        state = {key: summary.get(key) for key in ("status", "stop_reason")}
        try:
            self.run.summary.update(state | best)
        finally:  # or the next job in this process would take the run for a notebook's
            self.run.finish(int(state["status"] not in ("finished", "stopped")))
        self.files.record(segment, last_step)
        if offline:
            paths = self.files.to_upload
            command = shlex.join(["wandb", "sync", *map(str, paths)]) if paths else None
            log.info(f"W&B ran offline. To upload: {command or sync_command(self.folder)}")

    def release(self) -> None:
        """End W&B's helper process, which holds the run's id and this job's settings."""
        if self._is_only_run:
            with suppress(Exception, SystemExit):  # either is raised if that process has died
                wandb.teardown()
