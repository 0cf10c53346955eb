"""A stored model, opened in one process to evaluate or to sample."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from dragon_exp.checkpoint.tensors import read_weights
from dragon_exp.config.compose import key_of
from dragon_exp.config.instantiate import custom_nodes, require_trust
from dragon_exp.config.memory import tunes
from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset
from dragon_exp.data.config import DragonConfig, TextConfig
from dragon_exp.data.reading.corpus import open_corpus
from dragon_exp.data.reading.downloads import refuse_downloads
from dragon_exp.data.reading.sources import find_files
from dragon_exp.data.reading.tokenizers import Tokenizer, restore_tokenizer
from dragon_exp.data.text import HeldOutText, require_targets
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import this_machine, to_device
from dragon_exp.inference.limits import check_generation
from dragon_exp.launch.check_config import check_data
from dragon_exp.launch.stored_config import for_evaluation
from dragon_exp.models.build import construct, load_weights
from dragon_exp.models.contracts import Stateful
from dragon_exp.runs.console import log
from dragon_exp.runs.stored import Stored
from dragon_exp.seeds import derive_seed, restoring_generators, seed_generators
from dragon_exp.step.batches import Batches, validation_metrics
from dragon_exp.step.build_task import build_task
from dragon_exp.step.gradients import Sums, add_up
from dragon_exp.step.objective import Objective
from dragon_exp.tasks.distill.config import ImagesConfig
from dragon_exp.tasks.gdpo.config import ExamplesConfig, PromptsConfig
from dragon_exp.tasks.lm.generation import Sampling, continue_text
from dragon_exp.tasks.stream.config import stream_of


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
        if window is None and not isinstance(self.model, Stateful):
            window = getattr(data, "seq_len", None)
        if samples > 1:
            self._check_room(samples, min(len(prompt) + tokens, window or 2**31))
        stop = data.stop_text if isinstance(data, ExamplesConfig) else None
        return continue_text(
            self.model,
            self.tokenizer,
            prompt,
            tokens,
            sampling,
            window,
            self.precision,
            samples,
            stop,
        )

    def _check_room(self, samples: int, context: int) -> None:
        """By a lower bound: two copies of each sample's state, or else its context's logits."""
        assert self.tokenizer
        if isinstance(self.model, Stateful):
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


def open_trained(stored: Stored, device: str, trust_code: bool) -> Trained:
    """In the run's precision on a GPU that has it, and otherwise in fp32."""
    config, machine = copy.deepcopy(stored.config), this_machine()
    found = machine.accelerator
    target = torch.device(found if device == "auto" else device)
    if target.type not in ("cpu", found):
        raise UsageError(f"torch finds no {device} device. Use cpu.")
    require_trust(config.model, stored.path, trust_code)
    if isinstance(config.model, DragonConfig):
        config.model.executor = "auto"  # the run's choice may have been for another device
    with restoring_generators():
        model = construct(config.model, stored.vocab_size)
    load_weights(model, read_weights(stored))
    precision = config.trainer.precision if machine.bf16 and target.type == "cuda" else "fp32"
    is_text = isinstance(config.data, TextConfig | ExamplesConfig)
    tokenizer = restore_tokenizer(stored.tokenizer) if is_text else None
    return Trained(model.to(target).eval(), tokenizer, config, stored.step, precision)


def open_data(
    stored: Stored,
    trained: Trained,
    path: str | None,
    data_keys: dict[str, Any] | None,
    trust_code: bool,
    overrides: Sequence[str],
) -> Any:
    """The run's validation set, or the files at `path`.

    `trained.config` takes the `overrides`, and `data_keys`, which come from flags.
    """
    config, data_keys = trained.config, data_keys or {}
    require_trust(config.data, stored.path, trust_code)
    vars(config).update(vars(for_evaluation(config, overrides)))
    data = config.data
    _check_flags(config, path, data_keys, overrides)
    if isinstance(data, ImagesConfig):
        if "encoding" in data_keys:
            raise UsageError("--encoding is for text, and this run reads images.")
        if path is not None:
            data.val_path, data.val_fraction = path, ImagesConfig().val_fraction
    elif isinstance(data, PromptsConfig) and path is not None:
        find_files(path, "--data")
        data.path, data.val_path, data.val_fraction = path, path, PromptsConfig().val_fraction
        data.val_prompts = 10**6  # the whole file, up to --max-tokens
    elif (path is not None or data_keys) and not isinstance(data, TextConfig):
        raise UsageError(f"The data options do not apply to a run on data={data.name}.")
    vars(data).update(data_keys)
    check_data(config)
    if path is None or not isinstance(data, TextConfig):
        refuse_downloads(config, overrides, lambda: stored)
        dataset = build_dataset(config, stored)
        if path is None and dataset.fingerprint != stored.fingerprint:
            what = "data or the teacher" if isinstance(data, ImagesConfig) else "data"
            log.warning(f"The {what} has changed since this model was trained on it.")
        return dataset
    assert trained.tokenizer
    corpus = open_corpus(find_files(path, "--data"), data, trained.tokenizer)
    text = HeldOutText(corpus, data, trained.tokenizer, stream_of(config))
    require_targets(text.held_out, f"{path} is too short", "Give more text.")
    if len(text.held_out) < len(corpus):
        log.warning(
            f"Reading the first {data.val_max_tokens:,} of {len(corpus):,} tokens. "
            "--max-tokens raises that."
        )
    return text


def _check_flags(
    config: Config, path: str | None, data_keys: dict[str, Any], overrides: Sequence[str]
) -> None:
    """Refuse an override that a flag would replace."""
    replaced = [*data_keys, *(["val_path", "val_fraction", "val_prompts"] if path else [])]
    if path and not isinstance(config.data, ImagesConfig):  # whose baselines read data.path
        replaced += ["path", "url", "sha256", "dataset"]
    for key in map(key_of, overrides):
        if key.startswith(tuple(f"data.{name}" for name in replaced)):
            raise UsageError(f"{key} has no effect beside the flag that sets it. Give only one.")


def rows_at_once(config: Config) -> int:
    """Without gradients, a few rows at a time fit wherever the model does."""
    micro = 1 if tunes(config) else config.data.micro_batch_size
    return min(micro if isinstance(micro, int) else config.data.batch_size, 16)


def evaluate(
    stored: Stored,
    device: str = "auto",
    path: str | None = None,
    data_keys: dict[str, Any] | None = None,
    trust_code: bool = False,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Metrics on the run's validation set, or on the files at `path`."""
    for key, node in custom_nodes(stored.config):
        if key.partition(".")[0] in ("task", "data"):
            require_trust(node, stored.path, trust_code)
    trained = open_trained(stored, device, trust_code)
    dataset = open_data(stored, trained, path, data_keys, trust_code, overrides)
    config = trained.config
    target = next(trained.model.parameters()).device
    task = build_task(config, dataset)
    objective = Objective(trained.model, task, target, trained.precision, False)
    batches = Batches(dataset, config.seed, config.data.batch_size, rows_at_once(config))
    parts = []
    with torch.no_grad():
        for item in batches.validation():
            seed_generators(derive_seed("validation", item.first_row))
            parts.append(Sums(*objective(to_device(item.batch.data, target))))
    loss, size, sums = add_up(parts, target)
    means = validation_metrics(
        float(loss), float(size), {k: float(v) for k, v in sums.items()}, dataset
    )
    return {"path": str(stored.path), "step": stored.step, "targets": int(size), **means}
