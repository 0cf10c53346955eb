"""Score texts with a stored model, and answer multiple-choice questions."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from dragon_exp.errors import UsageError
from dragon_exp.inference.trained import Trained
from dragon_exp.models.contracts import conventions_of
from dragon_exp.tasks.lm.choices import accuracies, encode_questions
from dragon_exp.tasks.lm.contexts import default_window
from dragon_exp.tasks.lm.likelihood import BATCH_SIZE, Scorer
from dragon_exp.tasks.lm.questions import Question


def scorer_of(trained: Trained, window: int | None, batch_size: int | None) -> Scorer:
    model, config = trained.model, trained.config
    if trained.tokenizer is None:
        raise UsageError("This model was not trained on text, so it cannot score any.")
    conventions_of(model).check_length(window or 0, "The window")
    return Scorer(
        model,
        trained.tokenizer.vocab_size,
        window or default_window(model, config.data.seq_len),
        trained.precision,
        batch_size or BATCH_SIZE,
        trained_on=None if config.task.carries_state else config.data.seq_len,
    )


def answer(trained: Trained, scorer: Scorer, questions: Sequence[Question]) -> dict[str, Any]:
    assert trained.tokenizer
    pairs = encode_questions(questions, trained.tokenizer, trained.config)
    chance = fmean(1 / len(question.choices) for question in questions)
    return {"questions": len(questions), **accuracies(questions, pairs, scorer), "chance": chance}
