"""Accuracy on multiple-choice questions, and a callback that logs it at each validation."""

import math
from collections.abc import Sequence
from itertools import islice, takewhile
from statistics import fmean
from typing import Any

from torch import nn

from dragon_exp.config.schema import Config
from dragon_exp.data.config import unescape
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.models.base import evaluating
from dragon_exp.models.contracts import conventions_of
from dragon_exp.tasks.lm.config import ChoicesConfig
from dragon_exp.tasks.lm.contexts import default_window
from dragon_exp.tasks.lm.likelihood import Pair, Scorer
from dragon_exp.tasks.lm.questions import Question, read_questions
from dragon_exp.tasks.lm.samples import weights_to_copy, whole_model
from dragon_exp.training.callbacks.averaging import averaged_weights
from dragon_exp.training.callbacks.base import Order, StepCallback


def encode_questions(
    questions: Sequence[Question], tokenizer: Tokenizer, config: Config
) -> list[Pair]:
    """A pair for each choice.

    A token may span the prompt's end and a choice's start. So each choice is tokenized with its
    prompt, and the context is the tokens that the prompt and all those texts share.
    """
    pairs = []
    for prompt, choices, _ in questions:
        texts = [tokenizer.encode(prompt + choice) for choice in ("", *choices)]
        columns = takewhile(lambda tokens: len({*tokens}) == 1, zip(*texts, strict=False))
        shared = [tokens[0] for tokens in columns][: max(0, min(map(len, texts[1:])) - 1)]
        context = shared or _start_of_text(tokenizer, config)
        pairs += [(context, text[len(shared) :]) for text in texts[1:]]
    return pairs


def _start_of_text(tokenizer: Tokenizer, config: Config) -> list[int]:
    separator = unescape(getattr(config.data, "separator", "")) or "\n"
    if not (tokens := tokenizer.encode_continuation(separator)):
        raise UsageError("A prompt is too short to give the model a token. Add a word to it.")
    return tokens


def accuracies(
    questions: Sequence[Question], pairs: Sequence[Pair], scorer: Scorer
) -> dict[str, float | None]:
    """`accuracy_norm` divides each choice's log-probability by its length in characters."""
    scores = iter(scorer.score(pairs))
    right: dict[str, list[bool]] = {"accuracy": [], "accuracy_norm": []}
    for _, choices, answer in questions:
        plain = [score.log_probability for score in islice(scores, len(choices))]
        normalized = [each / len(choice) for each, choice in zip(plain, choices, strict=True)]
        for name, values in zip(right, (plain, normalized), strict=True):
            right[name].append(values.index(max(values)) == answer)
    report: dict[str, float | None] = {}
    for name, results in right.items():
        report[name] = share = fmean(results)
        others = len(results) - 1
        report[f"{name}_stderr"] = math.sqrt(share * (1 - share) / others) if others else None
    return report


class Choices(StepCallback):
    """Rank 0 answers all questions with the whole model, so every layout logs the same."""

    order = Order.EVALUATE

    def __init__(self, name: str, config: ChoicesConfig) -> None:
        self.name, self.config = name, config
        self.questions = read_questions(str(config.path), f"callbacks.{name}.path")
        self._pairs: list[Pair] = []

    def check_before_launch(self, model: nn.Module, dataset: Dataset) -> None:
        conventions_of(model).check_length(self.config.window or 0, f"callbacks.{self.name}.window")
        texts = [prompt + "".join(choices) for prompt, choices, _ in self.questions]
        _tokenizer(dataset).encode(texts)  # a vocabulary of characters may lack some

    def on_step_end(self) -> None:
        if "val/loss" not in self.module.row:
            return
        report: Any = None
        with averaged_weights(self.module):
            weights = weights_to_copy(self.module)
            if self.strategy.is_global_zero:
                report = self._answer(whole_model(self.module, weights))
        for name, value in self.strategy.broadcast(report).items():
            if value is not None:
                self.module.log(f"val/{self.name}/{name}", value)

    def _answer(self, model: nn.Module) -> Any:
        config, tokenizer = self.module.config, _tokenizer(self.module.batches.dataset)
        self._pairs = self._pairs or encode_questions(self.questions, tokenizer, config)
        window = self.config.window or default_window(model, config.data.seq_len)
        scorer = Scorer(
            model, tokenizer.vocab_size, window, config.trainer.precision, self.config.batch_size
        )
        with evaluating(model):
            return accuracies(self.questions, self._pairs, scorer)


def _tokenizer(dataset: Any) -> Tokenizer:
    return dataset.tokenizer
