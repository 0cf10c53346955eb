"""Weights & Biases, as a copy of metrics.jsonl that can fail without harm."""

import html
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from lightning.pytorch.loggers import Logger

from dragon_exp.callbacks.wandb_identity import identity
from dragon_exp.config.run import WandbConfig
from dragon_exp.config.schema import Config
from dragon_exp.runs.checkpoints import Checkpoint, without_carried
from dragon_exp.runs.console import log
from dragon_exp.runs.files import read_json, write_json
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.media import Histogram, Media, Picture, Table, Video
from dragon_exp.runs.rows import Row, read_rows

_PATIENCE_SECONDS = 30
_QUICK_SECONDS = 0.2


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
        self._waiting: dict[str, Any] | None = None
        self._last_row_at = 0.0
        self._is_only_run = False  # a notebook may have a W&B run of its own

    @property
    def name(self) -> str:
        return "wandb"

    @property
    def version(self) -> str | None:
        return self.run.id if self.run else None

    @property
    def experiment(self) -> Any:
        self.flush()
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
                    if self._is_only_run:  # its helper process may still hold the run's id
                        wandb.teardown()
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
        self.run = wandb.init(
            **identity(self.config, self.folder),
            group=self.options.group,
            tags=self.config.run.tags or None,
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

    def log_step(
        self,
        step: int,
        row: Mapping[str, Any],
        samples: Sequence[Row],
        media: Mapping[str, Media] | None = None,
    ) -> None:
        """A row that follows another quickly waits for `flush`.

        W&B takes a millisecond a row, and straight after a row is read a GPU would idle meanwhile.
        """
        self.flush()
        # A resumed run repeats some steps, with the same results.
        if self.run is None or step <= self._logged:
            return
        with self._harmless():
            import wandb

            data = {**row, "step": step}
            data |= {name: _shown(wandb, item) for name, item in (media or {}).items()}
            if samples:
                texts = (html.escape(sample["prompt"] + sample["text"]) for sample in samples)
                data["sample"] = wandb.Html("".join(f"<pre>{text}</pre>" for text in texts))
            self._waiting = data
        before, self._last_row_at = self._last_row_at, time.monotonic()
        if media or self._last_row_at > before + _QUICK_SECONDS:
            self.flush()

    def flush(self) -> None:
        data, self._waiting = self._waiting, None
        if data is not None and self.run is not None:
            with self._harmless():
                self.run.log(data, step=data["step"], commit=True)
                self._logged = data["step"]

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """For users' callbacks: these join the next row in W&B alone."""
        self.flush()
        if self.run is not None:
            with self._harmless():
                self.run.log(dict(metrics), step=self._logged + 1, commit=False)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The config is sent when the run opens."""

    def close(self, exit_code: int, summary: Mapping[str, Any]) -> None:
        self.flush()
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
        if self.options.log_model and summary.get("status") == "finished":
            self._log_best(offline)
        self.run.finish(exit_code)
        self.run = None
        if offline:
            write_json(self._ledger, self._segments | {segment.name: self._logged})
            paths = [str(segment.with_name(name)) for name in [*self._segments, segment.name]]
            log.info(f"W&B ran offline. To upload: wandb sync {shlex.join(paths)}")

    def _log_best(self, offline: bool) -> None:
        import wandb

        best = Checkpoint((self.folder.checkpoints / "best").resolve())
        about = {"step": best.step, "val/loss": best.manifest["val_loss"]}
        artifact = wandb.Artifact(f"model-{self.run.id}", "model", metadata=about)
        with without_carried(best) as folder:
            artifact.add_dir(str(folder))
        self.run.log_artifact(artifact, aliases=["best"])
        if not offline:  # an upload may take longer than `finish` waits
            artifact.wait()

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(f"W&B failed ({error}). The run goes on, and metrics.jsonl has every row.")
            run, self.run = self.run, None
            with suppress(Exception):
                run.finish(1)


def _shown(wandb: Any, item: Media) -> Any:
    match item:
        case Histogram(counts, edges):
            return wandb.Histogram(np_histogram=(list(counts), list(edges)))
        case Picture(path):
            return wandb.Image(str(path))
        case Video(path):
            return wandb.Video(str(path), format=path.suffix[1:])
        case Table(columns, rows):
            return wandb.Table(columns=list(columns), data=[list(row) for row in rows])
