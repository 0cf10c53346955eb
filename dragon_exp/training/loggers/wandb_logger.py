"""The Weights & Biases logger. It copies metrics.jsonl, and its failure never stops a run."""

import html
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from lightning.pytorch.loggers.logger import DummyLogger, Logger

from dragon_exp.config.schema import Config
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.media import Histogram, Media, Picture, Table, Video
from dragon_exp.runs.rows import Row
from dragon_exp.training.loggers.base import RunLogger, steps_after
from dragon_exp.training.loggers.wandb_folder import sync_command

if TYPE_CHECKING:
    from dragon_exp.training.loggers.wandb_session import WandbSession

# Logged in each row, so the summary has the step up to which W&B has every row. W&B's `_step` does
# not serve: it counts a callback's extra rows too, and a resume drops it from the summary.
_LOGGED_THROUGH = "logged_through"


class WandbLogger(Logger, RunLogger):
    """For rank 0. Each launch of a run continues one W&B run, and logs each step once.

    A step's values wait until the next step is under way, since callbacks may still add to them.
    """

    def __init__(self, config: Config, folder: RunFolder) -> None:
        super().__init__()
        self.config, self.folder = config, folder
        self.session: WandbSession | None = None
        self.run: Any = None
        self.current_step: Callable[[], int] = lambda: 0
        self.logged = -1  # W&B has every row up to this step
        self.errors: dict[str, str] = {}  # the first of each kind
        self._repeated = -1  # a launch from an older checkpoint repeats the steps up to this one
        self._pending: list[dict[str, Any]] = []
        self._pending_step = -1
        self._step_is_ours = True  # W&B's `_step` is our step, unless it may have run ahead

    @property
    def name(self) -> str:
        return "wandb"

    @property
    def version(self) -> str | None:
        return self.run.id if self.run else None

    @property
    def experiment(self) -> Any:
        """W&B's run; a stand-in that does nothing where W&B is disabled or has failed."""
        self.flush()
        return self.run or DummyLogger().experiment

    def open(self) -> None:
        with self._warn_on_error():
            # Imported here, since wandb takes a second to load.
            from dragon_exp.training.loggers.wandb_session import WandbSession

            self.session = WandbSession(self.config, self.folder)
            self.session.start()
            if self.session.run is not None:
                self.catch_up(self.session)

    def catch_up(self, session: "WandbSession") -> int:
        """Log what the run's folder has and W&B lacks. Returns the number of steps."""
        run = session.run
        run.define_metric(_LOGGED_THROUGH, hidden=True)
        run.define_metric("*", step_metric="step")
        if run.offline:
            self.logged = session.files.last_step
        else:  # a run that an older version logged has only `_step`
            counter = run.summary.get("_step", -1)
            self.logged = run.summary.get(_LOGGED_THROUGH, counter)
            self._step_is_ours = counter == self.logged
        self.session, self.run = session, run
        start = self.folder.summary().get("step", 0)
        self.current_step = lambda: start
        self._repeated = self.logged if self.logged > start else -1
        missed = steps_after(self.logged, self.folder)
        for step, row, samples in missed:
            self.log_step(step, row, samples)
        return len(missed)

    def log_step(
        self,
        step: int,
        row: Mapping[str, Any],
        samples: Sequence[Row],
        media: Mapping[str, Media] | None = None,
    ) -> None:
        if self.run is None or step <= self.logged:
            return
        shown = dict(media or {}) | ({"sample": samples} if samples else {})
        for name, item in shown.items():
            with self._warn_on_error():
                self._buffer(step, {name: _to_wandb(item)})
        self._buffer(step, {**row, _LOGGED_THROUGH: step})

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """For users' callbacks. These values go to W&B alone, by default at the current step."""
        now = self.current_step()
        step = now if step is None else step
        if self.run is None or now <= self._repeated:
            return
        if step == now > self.logged:
            self._buffer(step, dict(metrics))
        else:  # W&B cannot change a row, but charts use `step`, so another row does as well
            self.flush()
            self._send(0, [{**metrics, "step": step}])

    def _buffer(self, step: int, values: dict[str, Any]) -> None:
        self._send_before(step)
        self._pending_step = step
        self._pending.append(values | {"step": step})

    def flush(self) -> None:
        """Send the values of earlier steps. W&B takes about a millisecond for a row."""
        self._send_before(self.current_step())

    def _send_before(self, step: float) -> None:
        if self._pending and self._pending_step < step:
            parts, self._pending = self._pending, []
            # On closing, a step with only a callback's values may still get its row on resume.
            if step < math.inf or any(_LOGGED_THROUGH in part for part in parts):
                self.logged = self._pending_step
            parts.sort(key=lambda part: _LOGGED_THROUGH in part)
            parts[-1][_LOGGED_THROUGH] = self.logged
            self._send(self._pending_step, parts)

    def _send(self, step: int, parts: list[dict[str, Any]]) -> None:
        """Send one row in parts, so that a value that W&B rejects does not lose the others."""
        # W&B drops a row below its own counter, which a callback's `wandb.log` moves too. The
        # public `run.step` asks the helper process, and would double the time of a row.
        number = max(step, getattr(self.run, "_local_step", 0)) if self._step_is_ours else None
        for part in parts:
            with self._warn_on_error():
                self.run.log(part, step=number, commit=part is parts[-1])

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """For users' callbacks. The run's own config is sent when it opens."""
        if self.run is not None:
            with self._warn_on_error():
                self.run.config.update(params, allow_val_change=True)

    def close(self, summary: Mapping[str, Any]) -> None:
        if self.session is None:
            return
        if self.session.run is not None:
            self._send_before(math.inf)
            if self.session.options.log_model and summary.get("status") == "finished":
                with self._warn_on_error():
                    self.session.log_best_checkpoint()
            with self._warn_on_error():
                self.session.finish(summary, self.logged)
        self.session.release()
        self.session = self.run = None

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (kind := type(error).__name__) not in self.errors:
                self.errors[kind] = str(error) or kind
                log.warning(
                    f"W&B failed ({self.errors[kind]}). metrics.jsonl has every row. To send those "
                    f"that W&B lacks, once the run has ended: {sync_command(self.folder)}"
                )


def _to_wandb(item: Media | Sequence[Row]) -> Any:
    import wandb

    match item:
        case Histogram(counts, edges):
            return wandb.Histogram(np_histogram=(np.array(counts), np.array(edges)))
        case Picture(path):
            return wandb.Image(str(path))
        case Video(path):
            return wandb.Video(str(path), format=cast(Any, path.suffix[1:]))
        case Table(columns, rows):
            return wandb.Table(columns=list(columns), data=[list(row) for row in rows])
        case samples:
            texts = (html.escape(sample["prompt"] + sample["text"]) for sample in samples)
            return wandb.Html("".join(f"<pre>{text}</pre>" for text in texts))
