"""Users' callbacks that write to the logger, and one that lets a test act in mid-run."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch import Callback

from dragon_exp.runs.files import write_text
from dragon_exp.runs.media import Histogram
from tests.support import wait_until


def own(name):
    return f"callbacks.{name.lower()}._target_=tests.training.loggers.own_logging.{name}"


class Pause(Callback):
    """Waits before the update after `step`, for as long as the file with its process id exists."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.logger.experiment.mark_preempting()  # W&B then sends at once, not in 15 s
            write_text(file := Path(trainer.default_root_dir, "paused"), str(os.getpid()))
            wait_until(lambda: not file.exists())


@contextmanager
def at_step(lab, step, action):
    """Overrides for a run that waits at this step while `action(pid)` runs."""
    file, done = lab.folder / "run" / "paused", []

    def act():
        wait_until(file.exists, 60)
        try:
            done.append(action(int(file.read_text())))
        finally:
            file.unlink()

    thread = threading.Thread(target=act, daemon=True)
    thread.start()
    yield [own("Pause"), f"callbacks.pause.step={step}"]
    thread.join(10)
    assert done


class Steps(Callback):
    """Each value is the step at which it should show."""

    def on_train_batch_start(self, trainer, *_):
        trainer.logger.log_metrics({"before": trainer.global_step}, trainer.global_step)

    def on_train_batch_end(self, trainer, *_):
        step = trainer.global_step
        trainer.logger.log_metrics({"now": step})
        if step == 3:
            trainer.logger.log_metrics({"late": 1}, step=1)
            trainer.logger.log_metrics({"early": 1000}, step=1000)


class Direct(Callback):
    """Uses W&B's own run, and hands over values that W&B rejects."""

    def on_train_batch_end(self, trainer, module, *_):
        for _ in range(2):
            trainer.logger.experiment.log({"direct": trainer.global_step})
        trainer.logger.log_hyperparams({"mine": 7})
        trainer.logger.log_metrics({"odd": object()})
        module.media["wide"] = Histogram([1] * 600, range(601))
        module.media["narrow"] = Histogram([1, 2], [0, 1, 2])


class Writer(Callback):
    """Uses TensorBoard's own writer."""

    def on_train_batch_end(self, trainer, module, *_):
        trainer.logger.experiment.add_scalar("direct", trainer.global_step, trainer.global_step)
        trainer.logger.log_metrics({"now": trainer.global_step})
        module.media["narrow"] = Histogram([1, 2], [0, 1, 2])
