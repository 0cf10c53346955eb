"""A stored config may name any address, so its downloads need the user's consent."""

import dataclasses
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dragon_exp.config.compose import key_of
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.data.chat.template_files import SETTINGS
from dragon_exp.data.config import TextConfig, is_jinja
from dragon_exp.data.reading.choose_tokenizer import (
    choose_tokenizer,
    needs_new_bpe,
    stored_template,
)
from dragon_exp.data.reading.corpus import has_split
from dragon_exp.data.reading.formats.huggingface import local_folder
from dragon_exp.data.reading.sources import is_downloaded
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import StoredModel


def refuse_downloads(
    config: Config, overrides: Sequence[str], source: Callable[[], StoredModel | None]
) -> None:
    """Refuse each download that no override names. `source` finds the stored model, if any."""
    given = {key_of(each) for each in overrides}
    for key, value in _downloads(config, source):
        if not given & {key, key.partition(".")[0]}:
            raise UsageError(
                f"The stored config would download {value}. If you want that, add "
                f"{shlex.quote(f'{key}={value}')} to the command."
            )


def _downloads(
    config: Config, source: Callable[[], StoredModel | None]
) -> Iterator[tuple[str, str]]:
    """The key and value of each thing that the config names and no local cache holds."""
    data, task = config.data, config.task
    for key, (repository, *files) in task.hub_files().items():
        if _is_only_on_hub(repository, *files):
            yield f"task.{key}", getattr(task, key)
    for key, (repository, *files) in config.model.hub_files().items():
        if _is_only_on_hub(repository, *files) and not source():
            yield f"model.{key}", repository
    name = data.tokenizer or "bytes"
    is_built_in = name == "bytes" or getattr(data, "vocab_size", None) is not None
    if not is_built_in and _is_only_on_hub(name, "tokenizer.json"):
        stored = source()
        if not stored or stored.config.data.tokenizer != name:
            yield "data.tokenizer", name
    if not isinstance(data, TextConfig):
        return
    template = data.chat_template or "plain"
    is_remote = (
        template != "plain" and not is_jinja(template) and _is_only_on_hub(template, SETTINGS)
    )
    if is_remote and stored_template(data, source()) is None:
        yield "data.chat_template", template
    for prefix, text in data.texts().items():
        if text.path is None and text.url is not None and not is_downloaded(text):
            yield f"{prefix}.url", text.url
        if text.dataset and not local_folder(text) and not _has_splits(text, source()):
            yield f"{prefix}.dataset", text.dataset


def _has_splits(text: TextConfig, stored: StoredModel | None) -> bool:
    if stored and text.reader_version is None:  # a config of version 0.1
        text = dataclasses.replace(text, reader_version=1)
    if needs_new_bpe(text, stored):
        return False  # training it would read the data set
    tokenizer = choose_tokenizer(text, stored)
    splits = filter(None, (text.dataset_split, text.dataset_val_split))
    return all(has_split(split, text, tokenizer) for split in splits)


def _is_only_on_hub(name: str, *files: str) -> bool:
    if Path(name).is_absolute() or user_path(name).exists():
        return False
    from huggingface_hub import try_to_load_from_cache

    try:
        return not all(isinstance(try_to_load_from_cache(name, file), str) for file in files)
    except ValueError:  # not a valid name on the hub; loading it will report that
        return False
