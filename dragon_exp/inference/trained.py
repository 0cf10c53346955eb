"""A stored model, opened in one process."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch
from torch import nn

from dragon_exp.checkpoint.tensors import read_weights
from dragon_exp.config.custom import require_trust
from dragon_exp.config.schema import Config
from dragon_exp.data.reading.tokenizers import Tokenizer, stored_tokenizer
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import this_machine
from dragon_exp.inference.limits import check_generation
from dragon_exp.models.build import construct, load_weights
from dragon_exp.models.contracts import Stateful, offers
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import restoring_generators
from dragon_exp.tasks.lm.generation import Sampling, continue_text


@dataclass(frozen=True)
class Trained:
    """`model` is a plain module in eval mode. `tokenizer` is None for a user's own data."""

    model: nn.Module
    tokenizer: Tokenizer | None
    config: Config
    step: int
    precision: str

    def stream(
        self, prompt: str, tokens: int, sampling: Sampling, window: int | None, samples: int = 1
    ) -> Iterator[list[str]]:
        data = self.config.data
        if self.tokenizer is None:
            raise UsageError("This model was not trained on text, so it cannot write any.")
        check_generation(prompt, tokens, samples, window)
        if window is None and not offers(self.model, Stateful):
            window = data.seq_len
        if samples > 1:
            self._check_memory(samples, min(len(prompt) + tokens, window or 2**31))
        return continue_text(
            self.model,
            self.tokenizer,
            prompt,
            tokens,
            sampling,
            window,
            self.precision,
            samples,
            data.stop_text,
        )

    def _check_memory(self, samples: int, context: int) -> None:
        """Refuse if not even two copies of each sample's state, or else its logits, would fit."""
        assert self.tokenizer
        if offers(self.model, Stateful):
            each = 2 * sum(state.nbytes for state in self.model.initial_state(1).layers)
        else:
            each = 2 * context * self.tokenizer.vocab_size
        device = next(self.model.parameters()).device
        is_gpu = device.type == "cuda"
        room = torch.cuda.mem_get_info(device)[1] if is_gpu else psutil.virtual_memory().total
        if samples * each > room:
            raise UsageError(
                f"{samples:,} samples at once need over {samples * each / 1e9:,.1f} GB, and "
                f"{device.type} has {room / 1e9:,.1f} GB. Lower --samples."
            )

    def generate(
        self,
        prompt: str = "\n",
        tokens: int = 200,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        window: int | None = None,
    ) -> str:
        """The text that follows `prompt`. `window` limits how far back the model sees."""
        pieces = self.stream(prompt, tokens, Sampling(temperature, top_k, top_p, seed), window)
        return "".join(piece for (piece,) in pieces)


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
    return Trained(model.to(target).eval(), tokenizer, config, stored.step, precision)
