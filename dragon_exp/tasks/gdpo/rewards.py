"""The built-in rewards, and users' own."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dragon_exp.config.custom import Custom
from dragon_exp.config.instantiate import instantiate, load_target
from dragon_exp.errors import RunError, UsageError
from dragon_exp.seeds import seed_generators
from dragon_exp.tasks.gdpo import sudoku
from dragon_exp.tasks.gdpo.examples import Example, Examples
from dragon_exp.tasks.gdpo.prompts import PromptFiles

LARGEST = 1e15  # a reward's square must fit a float with room to spare


def exact_match(answer: str, example: Example) -> float:
    return answer.strip() == (example.completion or "").strip()


def matching_characters(answer: str, example: Example) -> float:
    """The share of positions with the completion's character, out of the longer text's length."""
    answer, right = answer.strip(), (example.completion or "").strip()
    longer = max(len(answer), len(right))
    return sum(map(str.__eq__, answer, right)) / longer if longer else 1.0


BUILT_IN: dict[str, Callable[[str, Example], float]] = {
    "exact_match": exact_match,
    "matching_characters": matching_characters,
    "sudoku_rules": lambda answer, example: sudoku.rules_kept(example.prompt, answer),
    "sudoku_solved": lambda answer, example: sudoku.rules_kept(example.prompt, answer) == 1,
}


class Reward:
    """Scores an answer. It refuses a NaN or a huge score, which would spoil the whole batch."""

    def __init__(self, key: str, node: str | Custom, examples: Examples, least: float) -> None:
        self.key, self.node, self.least = key, node, least
        if isinstance(node, Custom):
            self._function = _users_function(node, key)
        else:
            _check_examples(key, node, examples)

    def __call__(self, answer: str, example: Example, seed: int) -> float:
        if not isinstance(self.node, Custom):
            return float(BUILT_IN[self.node](answer, example))
        subject = f"for the answer {answer!r:.200} to the prompt {example.prompt!r:.200}"
        seed_generators(seed)
        try:
            with torch.no_grad():
                value = self._function(answer, copy.deepcopy(example.record))
        except Exception as error:
            error.add_note(f"In {self.key}, {subject}")
            raise
        try:
            number = float(value) if hasattr(value, "__float__") else float("nan")
        except (TypeError, ValueError, RuntimeError, OverflowError):  # an array, or a huge int
            number = float("nan")
        if not self.least <= number <= LARGEST:
            raise RunError(
                f"{self.key} ({self.node._target_}) returned {value!r:.60} {subject}. It must "
                f"return a number from {self.least:g} to {LARGEST:g}. Correct it, and give the "
                "same command again."
            )
        return number


def _check_examples(key: str, name: str, examples: Examples) -> None:
    instead = f"{key}._target_" + (f", or {key}=null" if key.endswith("easy_reward") else "")
    if not name.startswith("sudoku"):
        if examples.lacks_completion:
            raise UsageError(
                f"{key}={name} needs completions. {examples.lacks_completion} Or set {instead}."
            )
    elif isinstance(examples, PromptFiles):
        for example in (*examples.train, *examples.validation):
            if sudoku.size_of(example.prompt) is None:
                raise UsageError(
                    f"{key}={name} needs prompts of 16 or 81 digits and dots and then =, not "
                    f"{example.prompt!r:.100}. Correct the file, or set {instead}."
                )


def _users_function(node: Custom, key: str) -> Callable[[str, dict[str, Any]], Any]:
    """The user's reward. A function gets the node's keys on each call, and a class only once."""
    target, keys = load_target(node, key)
    if inspect.isclass(target):
        target, keys = instantiate(node, key), {}
    try:
        inspect.signature(target).bind("answer", "record", **keys)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{key}._target_={node._target_} must take (answer, record) and the keys of {key}: "
            f"{error}."
        ) from None
    return partial(target, **keys)
