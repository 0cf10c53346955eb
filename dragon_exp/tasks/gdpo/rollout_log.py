"""A callback that records some of GDPO's training answers, in the run's folder and its logger."""

from typing import Any, cast

from dragon_exp.runs.console import log
from dragon_exp.runs.media import Table
from dragon_exp.runs.rows import append_row, truncate_rows
from dragon_exp.tasks.gdpo.config import ROLLOUTS_FILE
from dragon_exp.tasks.gdpo.task import Gdpo
from dragon_exp.training.callbacks.base import Order, StepCallback

COLUMNS = ("row", "prompt", "answer", "hard_reward", "easy_reward", "advantage")


class RolloutLog(StepCallback):
    order = Order.RECORD
    rank_zero_only = True

    def on_fit_start(self, *_: Any) -> None:
        module, config = self.module, self.module.config
        self.file = module.folder.path / ROLLOUTS_FILE
        truncate_rows(self.file, module.step - module.owes_validation)
        if getattr(config.model, "dropout", 0):
            log.info("task=gdpo turns dropout off. model.dropout is only passed on to later runs.")
        if config.run.init_from is None and not module.step:
            log.warning(
                "task=gdpo starts from random weights, whose answers seldom earn a reward. Warm "
                "up with task=lm and give that run as run.init_from, as `bundle sudoku` does."
            )

    def on_step_end(self) -> None:
        module, task = self.module, cast(Gdpo, self.module.objective.task)
        if "val/loss" not in module.row:
            return
        rows = [
            (row, task.example(row).prompt, each.answer.text, each.hard, each.easy, each.advantage)
            for row, each in enumerate(task.rollouts[: task.options.shown_answers])
        ]
        for values in rows:
            append_row(self.file, {"step": module.step, **dict(zip(COLUMNS, values, strict=True))})
        if rows:
            module.media["rollouts"] = Table(COLUMNS, rows)
