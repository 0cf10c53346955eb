"""Datasets with one prompt a row: with its completion for task=lm, and without for task=gdpo."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import IGNORE
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.step.contracts import Metric
from dragon_exp.tasks.gdpo.config import GdpoConfig


class Example(NamedTuple):
    prompt: str
    completion: str | None  # the right answer, without the text that ends it
    record: dict[str, Any]  # every field, for the rewards
    prompt_tokens: NDArray[Any]
    completion_tokens: NDArray[Any] | None  # with the text that ends it


class Examples(ABC):
    """A source of examples: files of prompts, or a generator of puzzles."""

    tokenizer: Tokenizer
    stop: str | None
    fingerprint: str
    train_rows: int | None = None  # None if examples are generated on demand
    validation_rows: int
    longest_prompt: int  # in tokens
    longest_completion: int
    longest_pair: int
    lacks_completion: str | None = None  # a message about the first example without a completion

    @abstractmethod
    def train_example(self, draw: int) -> Example:
        """The example at position `draw` in the run's order of training."""

    @abstractmethod
    def val_example(self, index: int) -> Example: ...


class ExampleDataset:
    def __init__(self, examples: Examples, batch_size: int) -> None:
        self.examples, self.batch_size = examples, batch_size
        self.tokenizer, self.vocab_size = examples.tokenizer, examples.tokenizer.vocab_size
        self.fingerprint, self.validation_rows = examples.fingerprint, examples.validation_rows
        self.training_rows = examples.train_rows

    def spec_entries(self) -> dict[str, Any]:
        examples = self.examples
        return {
            "vocab_size": self.vocab_size,
            "train_prompts": examples.train_rows,
            "val_prompts": self.validation_rows,
            "longest_prompt": examples.longest_prompt,
            "longest_completion": examples.longest_completion,
        }

    def summary_line(self) -> str:
        rows = self.examples.train_rows
        trained = "Generated" if rows is None else f"{rows:,}"
        return f"{trained} prompts to train on, {self.validation_rows:,} to validate on"


class CompletionDataset(ExampleDataset):
    """A row is a prompt and its completion, and only the completion is a target."""

    def batch(self, step: int, rows: range) -> dict[str, Tensor]:
        return self._padded(
            self.examples.train_example(step * self.batch_size + row) for row in rows
        )

    def validation_batch(self, rows: range) -> dict[str, Tensor]:
        return self._padded(map(self.examples.val_example, rows))

    def logit_metrics(self, logits: Tensor, batch: Any) -> dict[str, Metric]:
        """`solved` is the share of rows whose greedy answer is the completion, token for token."""
        targets = batch["targets"]
        is_right = (logits.argmax(-1) == targets) | (targets == IGNORE)
        return {"solved": (is_right.all(-1).sum(), len(targets))}

    def _padded(self, examples: Iterable[Example]) -> dict[str, Tensor]:
        pairs = [(each.prompt_tokens, each.completion_tokens) for each in examples]
        return pad_pairs(pairs, self.examples.longest_pair - 1)


class PromptDataset(ExampleDataset):
    """A batch holds only row numbers. The task looks up their prompts and samples the answers."""

    def batch(self, step: int, rows: range) -> dict[str, Tensor]:
        return {"rows": torch.tensor(rows)}

    def validation_batch(self, rows: range) -> dict[str, Tensor]:
        return {"held_out": torch.tensor(rows)}


def as_dataset(examples: Examples, config: Config) -> ExampleDataset:
    """Prompts alone for task=gdpo, and prompts with their completions for any other task."""
    if isinstance(config.task, GdpoConfig):
        return PromptDataset(examples, config.data.batch_size)
    if examples.lacks_completion:
        raise UsageError(f"task={config.task.name} needs completions. {examples.lacks_completion}")
    return CompletionDataset(examples, config.data.batch_size)


def pad_pairs(pairs: Sequence[tuple[Any, Any]], width: int) -> dict[str, Tensor]:
    """`inputs` and `targets` [B, width], from the tokens of each row's prompt and its answer."""
    tokens = np.zeros((len(pairs), width + 1), dtype=np.int64)
    targets = np.full((len(pairs), width), IGNORE, dtype=np.int64)
    for row, (prompt, answer) in enumerate(pairs):
        start, end = len(prompt), len(prompt) + len(answer)
        tokens[row, :start] = prompt
        tokens[row, start:end] = targets[row, start - 1 : end - 1] = answer
    return {"inputs": torch.from_numpy(tokens[:, :-1].copy()), "targets": torch.from_numpy(targets)}
