"""TensorBoard, as a copy of metrics.jsonl."""

import json
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from lightning.pytorch.loggers import TensorBoardLogger

from dragon_exp.config.schema import Config
from dragon_exp.errors import require_extra
from dragon_exp.runs.files import read_json
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.media import Histogram, Media, Picture, Table, Video
from dragon_exp.runs.rows import Row
from dragon_exp.training.loggers.base import RunLogger, steps_after


class TensorBoardRunLogger(TensorBoardLogger, RunLogger):
    """For rank 0. Each launch adds an event file, and logs each step once.

    `logged.json` has the last step that was written, and whether that launch ended cleanly.
    """

    def __init__(self, config: Config, folder: RunFolder) -> None:
        require_extra("logger=tensorboard", "tensorboard", "tensorboard")
        super().__init__(folder.path, name="tensorboard", version="", default_hp_metric=False)
        self.folder = folder
        self.current_step: Callable[[], int] = lambda: 0
        self._progress_file = folder.path / "tensorboard" / "logged.json"
        self._logged = -1

    def open(self) -> None:
        start = self.folder.summary().get("step", 0)
        self.current_step = lambda: start
        if earlier := list(self._progress_file.parent.glob("events.out.tfevents.*")):
            # TensorBoard reads the files in the order of their names, which count whole seconds.
            if any(f".{int(time.time())}." in file.name for file in earlier):
                time.sleep(1 - time.time() % 1)
            progress = {"step": start, "saved": False}  # for files that an older version wrote
            with suppress(OSError, ValueError):
                progress = read_json(self._progress_file)
            self._logged = min(progress["step"], start)
            if progress["step"] > start or not progress["saved"]:
                self._hide_from(start + 1)
        self._progress_file.unlink(missing_ok=True)  # in someone else's run it may be a link
        for step, row, samples in steps_after(self._logged, self.folder):
            self._write(step, row, samples)
            self._logged = step
        self._write_progress(saved=False)

    def _hide_from(self, step: int) -> None:
        """Tell TensorBoard that these steps are about to be repeated."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        for _ in range(2):  # TensorBoard takes the first such event for a start, not a restart
            restart = Event(session_log=SessionLog(status=SessionLog.START))
            self.experiment.file_writer.add_event(restart, step)

    def _write_progress(self, saved: bool) -> None:
        self.experiment.flush()
        self._progress_file.write_text(json.dumps({"step": self._logged, "saved": saved}))

    def log_step(
        self,
        step: int,
        row: Mapping[str, Any],
        samples: Sequence[Row],
        media: Mapping[str, Media] | None = None,
    ) -> None:
        if step > self._logged:
            self._write(step, row, samples)
            for name, item in (media or {}).items():
                self._write_media(name, item, step)
            self._logged = step
            self._write_progress(saved=False)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, self.current_step() if step is None else step)

    def _write(self, step: int, row: Mapping[str, Any], samples: Sequence[Row]) -> None:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                self.experiment.add_scalar(name, value, step)
        for sample in samples:  # Markdown shows indented text verbatim
            text = textwrap.indent(sample["prompt"] + sample["text"], "    ")
            self.experiment.add_text("sample", text, step)

    def _write_media(self, name: str, item: Media, step: int) -> None:
        """TensorBoard plays no video file, so it gets the path."""
        match item:
            case Histogram(counts, edges):
                middles = (np.array(edges[1:]) + edges[:-1]) / 2
                moments = [float(np.dot(counts, middles**power)) for power in range(3)]
                self.experiment.add_histogram_raw(
                    name, edges[0], edges[-1], *moments, edges[1:], counts, step
                )
            case Picture(path):
                from matplotlib.image import imread  # imported late: it takes half a second

                self.experiment.add_image(name, imread(path), step, dataformats="HWC")
            case Video(path):
                self.experiment.add_text(name, f"    {path}", step)
            case Table(columns, rows):
                lines = (f"{k}: {v}" for row in rows for k, v in zip(columns, row, strict=True))
                self.experiment.add_text(name, textwrap.indent("\n".join(lines), "    "), step)

    def finalize(self, status: str) -> None:
        """Do nothing: Lightning calls this before the run is over, so `close` ends the file."""

    def close(self, summary: Mapping[str, Any]) -> None:
        with suppress(OSError):  # the disk may be why the run ends
            self._write_progress(saved=summary["status"] != "failed")
        self.experiment.close()
