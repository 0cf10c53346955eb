"""The data that `eval` and `inspect` read: a run's validation set, or other files."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from dragon_exp.config.choices import choice_classes
from dragon_exp.config.compose import Sources, compose_groups, escaped, key_of
from dragon_exp.config.custom import require_trust
from dragon_exp.config.memory import is_autotuned
from dragon_exp.config.parse import to_dict
from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.corpus import open_corpus
from dragon_exp.data.reading.downloads import refuse_downloads
from dragon_exp.data.reading.splits import data_files
from dragon_exp.data.text import HeldOutText, require_targets
from dragon_exp.errors import UsageError
from dragon_exp.inference.trained import Trained
from dragon_exp.launch.check_config import check_config
from dragon_exp.runs.console import log
from dragon_exp.runs.stored import StoredModel

# The weights depend on these, so `eval` cannot change them.
_FIXED_DATA_KEYS = ("name", "_target_", "tokenizer", "vocab_size", "chat_template", "image_size")


def open_data(
    stored: StoredModel,
    trained: Trained,
    path: str | None,
    data_keys: dict[str, Any] | None,
    trust_code: bool,
    overrides: Sequence[str],
) -> Any:
    """The run's validation set, or the files at `path`.

    It changes `trained.config` by the `overrides`, and by `data_keys`, which come from flags.
    """
    config, data_keys = trained.config, data_keys or {}
    require_trust(config.data, stored.path, trust_code)
    vars(config).update(vars(_with_overrides(config, overrides)))
    data = config.data
    _check_flags(config, path, data_keys, overrides)
    data.keep_reading_as(stored.config.data)
    data.apply_eval_flags(path, data_keys)
    data.check(config)
    if path is None or not isinstance(data, TextConfig):
        refuse_downloads(config, overrides, lambda: stored)
        dataset = build_dataset(config, stored)
        if path is None and dataset.fingerprint != stored.fingerprint:
            log.warning(
                f"The {data.fingerprint_of} has changed since this model was trained on it."
            )
        return dataset
    assert trained.tokenizer
    corpus = open_corpus(data_files(path, "--data", data), data, trained.tokenizer)
    text = HeldOutText(corpus, data, trained.tokenizer, config.task.stretches)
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
    replaced += config.data.replaced_by_eval_data if path else ()
    for key in map(key_of, overrides):
        if key.startswith(tuple(f"data.{name}" for name in replaced)):
            raise UsageError(f"{key} has no effect beside the flag that sets it. Give only one.")


def rows_at_once(config: Config) -> int:
    """Without gradients, a few rows at a time fit wherever the model does."""
    micro = 1 if is_autotuned(config) else config.data.micro_batch_size
    return min(micro if isinstance(micro, int) else config.data.batch_size, 16)


def _with_overrides(stored: Config, overrides: Sequence[str]) -> Config:
    """A copy with the overrides of `data` and `task`, and without the stored cache folder."""
    config = copy.deepcopy(stored)
    if config.data.cache_dir:
        config.data.cache_dir = None
    if not overrides:
        return config
    task_keys = [key for task in choice_classes()["task"].values() for key in task.eval_keys]
    for override in overrides:
        section, _, name = key_of(override).partition(".")
        is_open = name in task_keys if section == "task" else name not in ("", *_FIXED_DATA_KEYS)
        if section not in ("data", "task") or not is_open or "=" not in override:
            raise UsageError(
                f"eval cannot change {key_of(override)}. It takes data.KEY=VALUE, except the "
                "tokenizer, the chat template and the image size, and these keys of task: "
                f"{', '.join(task_keys)}."
            )
    node = escaped(to_dict(Config(model=config.model, data=config.data, task=config.task)))
    changed = check_config(compose_groups(overrides, Sources(stored=node))[0])
    return dataclasses.replace(config, data=changed.data, task=changed.task)
