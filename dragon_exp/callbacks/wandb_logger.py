"""Weights & Biases, as a copy of metrics.jsonl that can fail without harm."""

import html
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from lightning.pytorch.loggers import Logger

from dragon_exp.callbacks.base import StepCallback
from dragon_exp.callbacks.record import plain_row
from dragon_exp.callbacks.samples import Samples
from dragon_exp.config.parse import to_dict
from dragon_exp.config.run import WandbConfig
from dragon_exp.config.schema import Config
from dragon_exp.runs.console import log
from dragon_exp.runs.files import read_json, write_json
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.rows import Row, read_rows

_PATIENCE_SECONDS = 30


class WandbLogger(Logger):
    """For rank 0. Each launch of a run continues one W&B run, and logs each step once.

    Offline, a launch leaves a segment, and `segments.json` lists those that were closed. One that
    a killed process left has lost an unknown number of rows, so it is written again.
    """

    def __init__(self, config: Config, folder: RunFolder) -> None:
        super().__init__()
        self.config, self.folder = config, folder
        self.options = cast(WandbConfig, config.logger)
        self.run: Any = None
        self._ledger = folder.path / "wandb" / "segments.json"
        self._segments: dict[str, int] = {}  # each closed one's last step
        self._logged = -1
        self._is_only_run = False  # a notebook may have a W&B run of its own

    @property
    def name(self) -> str:
        return "wandb"

    @property
    def version(self) -> str | None:
        return self.run.id if self.run else None

    @property
    def experiment(self) -> Any:
        return self.run

    def open(self) -> None:
        with self._harmless():
            import wandb

            self._is_only_run = wandb.run is None
            mode = self._mode(wandb)
            if mode == "online":
                try:
                    self._start(wandb, mode)
                except wandb.Error as error:
                    log.warning(f"W&B cannot be reached ({error}). Logging offline.")
                    mode = "offline"
            if mode == "offline":
                self._start(wandb, mode)

    def _mode(self, wandb: Any) -> str:
        """Never a mode in which W&B would ask for a key."""
        from requests.utils import get_netrc_auth

        mode: str = self.options.mode
        if mode not in ("auto", "online"):
            return mode
        settings = wandb.setup().settings  # from the environment and W&B's own files
        if mode == "auto" and settings.mode in ("offline", "dryrun", "disabled"):
            return "disabled" if settings.mode == "disabled" else "offline"
        if settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url):
            return "online"
        if mode == "online":
            log.warning("You are not logged in to W&B (wandb login). Logging offline.")
        return "offline"

    def _start(self, wandb: Any, mode: str) -> None:
        if mode == "offline":
            self._segments = read_json(self._ledger) if self._ledger.exists() else {}
            for segment in self._ledger.parent.glob("offline-run-*"):
                if segment.name not in self._segments:
                    shutil.rmtree(segment)
        spec = self.folder.spec()
        self.run = wandb.init(
            id=spec["id"],
            name=self.config.run.name,
            project=self.options.project or os.environ.get("WANDB_PROJECT") or "dragon_exp",
            entity=self.options.entity,
            group=self.options.group,
            tags=self.config.run.tags or None,
            config=to_dict(self.config),
            allow_val_change=True,
            dir=self.folder.path,
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="default" if self._is_only_run else "create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",
                init_timeout=_PATIENCE_SECONDS,
                finish_timeout=_PATIENCE_SECONDS,
            ),
        )
        self.run.define_metric("*", step_metric="step")
        if mode == "online":
            self._logged = self.run.starting_step - 1
            log.info(f"W&B: {self.run.url}")
        else:
            self._logged = max(self._segments.values(), default=-1)
        rows = {row["step"]: row for row in read_rows(self.folder.metrics_file)}
        samples = read_rows(self.folder.samples_file)
        for step in sorted({*rows, *(sample["step"] for sample in samples)}):
            self.log_step(step, rows.get(step, {}), [s for s in samples if s["step"] == step])

    def log_step(self, step: int, row: Mapping[str, Any], samples: Sequence[Row]) -> None:
        # A resumed run repeats some steps, with the same results.
        if self.run is None or step <= self._logged:
            return
        with self._harmless():
            import wandb

            data = {**row, "step": step}
            if samples:
                texts = (html.escape(sample["prompt"] + sample["text"]) for sample in samples)
                data["sample"] = wandb.Html("".join(f"<pre>{text}</pre>" for text in texts))
            self.run.log(data, step=step, commit=True)
            self._logged = step

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """For users' callbacks: these join the next row in W&B alone."""
        if self.run is not None:
            with self._harmless():
                self.run.log(dict(metrics), step=self._logged + 1, commit=False)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The config is sent when the run opens."""

    def close(self, exit_code: int, summary: Mapping[str, Any]) -> None:
        with self._harmless():
            if self.run is not None:
                self._finish(exit_code, summary)
        if self._is_only_run:
            with self._harmless():
                import wandb

                wandb.teardown()  # ends its helper process, and forgets this job's settings

    def _finish(self, exit_code: int, summary: Mapping[str, Any]) -> None:
        segment, offline = Path(self.run.dir).parent, self.run.offline
        best = {f"best/{key}": value for key, value in summary.get("best", {}).items()}
        self.run.summary.update({key: summary.get(key) for key in ("status", "stop_reason")} | best)
        self.run.finish(exit_code)
        self.run = None
        if offline:
            write_json(self._ledger, self._segments | {segment.name: self._logged})
            paths = [str(segment.with_name(name)) for name in [*self._segments, segment.name]]
            log.info(f"W&B ran offline. To upload: wandb sync {shlex.join(paths)}")

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(f"W&B failed ({error}). The run goes on, and metrics.jsonl has every row.")
            run, self.run = self.run, None
            with suppress(Exception):
                run.finish(1)


class CopyToWandb(StepCallback):
    def __init__(self, logger: WandbLogger, samplers: Sequence[Samples]) -> None:
        self.logger, self.samplers = logger, samplers

    def on_step_end(self) -> None:
        module = self.module
        latest = [sampler.latest for sampler in self.samplers if sampler.latest]
        samples = [sample for sample in latest if sample["step"] == module.step]
        if module.writes_row or samples:
            self.logger.log_step(
                module.step, plain_row(module) if module.writes_row else {}, samples
            )
