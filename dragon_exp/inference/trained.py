"""A stored model, opened in one process."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import torch
from torch import nn

from dragon_exp.checkpoint.tensors import read_weights
from dragon_exp.config.custom import require_trust
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.data.chat.template import Message
from dragon_exp.data.reading.tokenizers import Tokenizer, stored_tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import host_copy, this_machine
from dragon_exp.inference.activations import Activations, activations
from dragon_exp.inference.generator import Chat, Given, TextGenerator, is_one_prompt
from dragon_exp.inference.limits import BATCH_SIZE, Request
from dragon_exp.inference.weights_file import new_file, write_weights
from dragon_exp.models.build import check_weights, construct, load_weights, meta_model
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import restoring_generators
from dragon_exp.tasks.lm.generation import Sampling


@dataclass(frozen=True)
class Trained:
    """`model` is a plain module in eval mode. `tokenizer` is None for a user's own data."""

    model: nn.Module
    tokenizer: Tokenizer | None
    config: Config
    step: int
    precision: str
    vocab_size: int | None = None
    fingerprint: str | None = None  # of the data that it was trained on

    @overload
    def generate(
        self, prompt: str | list[Message] = ..., tokens: int = ..., **options: Any
    ) -> str: ...
    @overload
    def generate(self, prompt: list[Given], tokens: int = ..., **options: Any) -> list[str]: ...
    def generate(  # type: ignore[misc]
        self,
        prompt: Any = "\n",
        tokens: int = 200,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        window: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        batch_size: int = BATCH_SIZE,
    ) -> str | list[str]:
        """The text that follows `prompt`, or the answer if it is a list of messages.

        For a list of prompts, the result is a list. The options are the flags of `generate`.
        """
        request = Request(tokens, 1, window, stop, ignore_eos, batch_size)
        generator = self.generator(request, Sampling(temperature, top_k, top_p, seed))
        is_one = is_one_prompt(prompt)
        texts = [each.text for each in generator.write([prompt] if is_one else list(prompt))]
        return texts[0] if is_one else texts

    def chat(
        self,
        system: str | None = None,
        tokens: int = 200,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        window: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Chat:
        """A conversation: `chat.say(text)` returns the answer, of at most `tokens` tokens."""
        request = Request(tokens, 1, window, stop)
        return Chat(self.generator(request, Sampling(temperature, top_k, top_p, seed)), system)

    def stream(
        self, prompt: str, tokens: int, sampling: Sampling, window: int | None, samples: int = 1
    ) -> Iterator[list[str]]:
        """Each item holds the next piece of each sample."""
        steps = self.generator(Request(tokens, samples, window), sampling).stream(prompt)
        return ([each.take() for each in completions] for completions in steps)

    def generator(self, request: Request, sampling: Sampling) -> TextGenerator:
        if self.tokenizer is None:
            raise UsageError("This model was not trained on text, so it cannot write any.")
        data = self.config.data
        return TextGenerator(self.model, self.tokenizer, data, self.precision, request, sampling)

    def activations(self, text: str) -> Activations:
        """A Dragon's x and g at each token of `text`, as [layers, tokens, neurons]."""
        return activations(self.model, self.tokenizer, text)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model's present weights as an export, which every command opens."""
        out, state = user_path(Path(path)), self.model.state_dict()
        with restoring_generators():
            described = meta_model(self.config.model, self.vocab_size)
        check_weights(described, {name: x.shape for name, x in state.items()}, "the edited model")
        stored = StoredModel(
            out,
            "export",
            self.config,
            self.step,
            self.vocab_size,
            self.tokenizer.definition if self.tokenizer else None,
            self.fingerprint,
            self.tokenizer.chat_template if self.tokenizer else None,
            {name: host_copy(x) for name, x in state.items()},
        )
        with new_file(out, overwrite, "overwrite=True") as temporary:
            write_weights(stored, temporary, "safetensors")


def open_trained(stored: StoredModel, device: str, trust_code: bool) -> Trained:
    """Load a model. It runs in the run's precision on a GPU with bf16, and otherwise in fp32."""
    config, machine = copy.deepcopy(stored.config), this_machine()
    found = machine.accelerator
    target = torch.device(found if device == "auto" else device)
    if target.type not in ("cpu", found):
        raise UsageError(f"torch finds no {device} device. Use cpu.")
    require_trust(config.model, stored.path, trust_code)
    if config.model.executor:
        config.model.executor = "auto"  # the run's choice may have been for another device
    with restoring_generators():
        model = construct(config.model, stored.vocab_size)
    load_weights(model, read_weights(stored))
    precision = config.trainer.precision if machine.bf16 and target.type == "cuda" else "fp32"
    tokenizer = stored_tokenizer(stored) if config.data.is_tokenized else None
    facts = stored.step, precision, stored.vocab_size, stored.fingerprint
    return Trained(model.to(target).eval(), tokenizer, config, *facts)
