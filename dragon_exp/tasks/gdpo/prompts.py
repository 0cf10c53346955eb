"""Prompts from JSON Lines files, held in memory."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from dragon_exp.config.schema import Config
from dragon_exp.data.order import locate
from dragon_exp.data.reading.finding import find_files
from dragon_exp.data.reading.formats.json_records import json_lines
from dragon_exp.data.reading.splits import split_files
from dragon_exp.data.reading.tokenizers import Tokenizer, tokenizer_for
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import derive_seed
from dragon_exp.tasks.gdpo.config import PromptsConfig
from dragon_exp.tasks.gdpo.examples import Example, ExampleDataset, Examples, as_dataset

MAX_RECORDS = 1_000_000
MAX_CHARACTERS = 2**28


class PromptFiles(Examples):
    """An epoch is a seeded permutation of the prompts."""

    def __init__(self, config: PromptsConfig, seed: int, tokenizer: Tokenizer) -> None:
        assert config.path is not None
        self.config, self.seed = config, seed
        self.tokenizer, self.stop = tokenizer, config.stop_text
        self._digest = hashlib.sha256(repr(tokenizer.definition).encode())
        val_files: list[Path] | None
        if config.only_validates:
            files = val_files = find_files(config.path, "--data", config)
        else:
            files, val_files = split_files(config)
        if val_files is None:
            self.train, held_out = _split(self._read(files), config)
        else:
            self.train = self._read(files)
            held_out = self._read(val_files)
        is_named = config.completion_field != PromptsConfig().completion_field
        if is_named and all(each.completion is None for each in self.train):
            raise UsageError(str(self.lacks_completion))
        self.fingerprint = self._digest.hexdigest()[:32]
        lengths = [
            (len(prompt), 0 if completion is None else len(completion))
            for *_, prompt, completion in (*self.train, *held_out)
        ]
        self.longest_prompt, self.longest_completion = map(max, zip(*lengths, strict=True))
        self.longest_pair = max(map(sum, lengths))
        self.validation = held_out[: config.validation_rows(self.longest_prompt)]
        self.train_rows, self.validation_rows = len(self.train), len(self.validation)

    def train_example(self, draw: int) -> Example:
        return self.train[locate(self.seed, len(self.train), draw)[1]]

    def val_example(self, index: int) -> Example:
        return self.validation[index]

    def _read(self, files: Sequence[Path]) -> list[Example]:
        examples, characters = list[Example](), 0
        for file in files:
            for where, record in json_lines(file, self.config.encoding):
                text = json.dumps(record, sort_keys=True)
                characters += len(text)
                if len(examples) == MAX_RECORDS or characters > MAX_CHARACTERS:
                    raise UsageError(
                        f"{where}: prompts are held in memory, up to {MAX_RECORDS:,} records and "
                        f"{MAX_CHARACTERS:,} characters. Give fewer."
                    )
                self._digest.update(text.encode())
                examples.append(self._example(record, where))
        if not examples:
            raise UsageError(f"{files[0]} has no records. Give a JSON object on each line.")
        self._digest.update(b"\n")
        return examples

    def _example(self, record: dict[str, Any], where: str) -> Example:
        config = self.config
        try:
            prompt = _text(record, config.prompt_field, "data.prompt_field")
        except ValueError as error:
            raise UsageError(f"{where} {error}") from None
        (tokens,) = self.tokenizer.encode([prompt])
        if not len(tokens):
            raise UsageError(f"{where} has an empty prompt. Remove the line.")
        if len(tokens) > config.max_prompt_tokens:
            raise UsageError(
                f"{where} has a prompt of {len(tokens):,} tokens. Shorten it, or raise "
                f"data.max_prompt_tokens ({config.max_prompt_tokens:,})."
            )
        try:
            completion = self._completion(record)
        except ValueError as error:  # a user's reward may need no completion
            self.lacks_completion = self.lacks_completion or f"{where} {error}"
            return Example(prompt, None, record, tokens, None)
        (ended,) = self.tokenizer.encode([completion + (self.stop or "")])
        return Example(prompt, completion, record, tokens, ended)

    def _completion(self, record: dict[str, Any]) -> str:
        completion = _text(record, self.config.completion_field, "data.completion_field")
        if self.stop is None:
            return completion
        completion = completion.removesuffix(self.stop)
        if (completion + self.stop).index(self.stop) < len(completion):
            raise ValueError(
                f"has {self.stop!r} inside its completion, where an answer would end. Set "
                "data.stop to text that no completion holds."
            )
        return completion


def _text(record: dict[str, Any], field: str, key: str) -> str:
    if field not in record:
        raise ValueError(f"has no field {field!r}; its fields are {list(record)[:12]}. Set {key}.")
    value = record[field]
    if type(value) is int:
        return str(value)
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise ValueError(f"has {value!r:.40} as its {field!r}, which must be Unicode text.")
    return value


def _split(examples: list[Example], config: PromptsConfig) -> tuple[list[Example], list[Example]]:
    """Split by each prompt's hash, so copies stay together and a sorted file is sampled evenly."""
    prompts = sorted({each.prompt for each in examples}, key=derive_seed)
    if len(prompts) < 2:
        raise UsageError(
            f"data.path={config.path} has one prompt, so none can be held out. Give more, or set "
            "data.val_path."
        )
    count = min(max(1, round(config.val_fraction * len(prompts))), len(prompts) - 1)
    order = {prompt: index for index, prompt in enumerate(prompts[:count])}
    held_out = sorted((e for e in examples if e.prompt in order), key=lambda e: order[e.prompt])
    return [each for each in examples if each.prompt not in order], held_out


def build_prompts(config: Config, source: StoredModel | None) -> ExampleDataset:
    data = cast(PromptsConfig, config.data)
    return as_dataset(PromptFiles(data, config.seed, tokenizer_for(data.tokenizer, source)), config)
