"""The keys of `data=text`, and checks that other file-based data shares."""

import io
import re
from dataclasses import dataclass, replace
from typing import Any

from dragon_exp.config.fields import execution, keys_of, result
from dragon_exp.config.paths import absolute, absolute_if_local
from dragon_exp.config.schema import Config, DataConfig
from dragon_exp.data.source_keys import about_source, check_mixture, with_reading_keys
from dragon_exp.errors import UsageError

MAX_STEP_TOKENS = 2**30  # their ids alone take 8 GiB


@dataclass
class TextConfig(DataConfig):
    name: str = "text"
    path: str | None = result(
        None, "A file, folder or glob; null is Python's standard library.", by_content=True
    )
    val_path: str | None = result(
        None, "Validation data; null holds out the end of `path`.", by_content=True
    )
    url: str | None = result(None, "A file to download once, if `path` is null.", by_content=True)
    sha256: str | None = result(None, "The checksum that `url` must have.", by_content=True)
    dataset: str | None = result(
        None, "A Hugging Face data set, by name or folder, in place of `path`.", by_content=True
    )
    dataset_config: str | None = result(None, "Its configuration (subset).", by_content=True)
    dataset_revision: str | None = result(None, "Its commit or tag on the hub.", by_content=True)
    dataset_split: str = result("train", "Its split to train on.", by_content=True)
    dataset_val_split: str | None = result(
        None, "Its split to validate on; null is `val_path` or `val_fraction`.", by_content=True
    )
    dataset_max_rows: int | None = result(
        None, "Read only the first rows of each split.", least=1, by_content=True
    )
    encoding: str = result("utf-8-sig", "Encoding of text and JSON Lines.", by_content=True)
    tokenizer: str = result(
        "bytes", "`bytes`, a Hugging Face name, or a tokenizer.json or its folder.", by_content=True
    )
    separator: str = result("\n\n", "Text between documents; `\\n` and `\\t` are understood.")
    text_field: str = result("text", "The field or column that holds a document.")
    prompt_field: str = result("prompt", "Without `text_field`: the part masked from the loss.")
    completion_field: str = result("completion", "Without `text_field`: the part learned.")
    sources: dict[str, "SourceConfig"] = result(
        {}, "A [mixture](mixtures.md), in place of `path`: a `weight` and reading keys by name."
    )
    seq_len: int = result(64, "Tokens in a row.", least=1, most=2**24)
    val_fraction: float = result(0.1, "Share held out, without `val_path`.", above=0, below=1)
    val_max_tokens: int = result(2_000_000, "Most targets in a validation.", least=1)
    cache_dir: str | None = execution(None, "Where tokens are cached; null is the user's cache.")

    implementation = "dragon_exp.data.build.build_text"
    blank_implementation = "dragon_exp.data.text.BlankText"
    is_tokenized = True

    def make_paths_absolute(self) -> None:
        self.path, self.val_path = absolute(self.path), absolute(self.val_path)
        self.cache_dir = absolute(self.cache_dir)
        self.tokenizer = absolute_if_local(self.tokenizer, ["bytes"])
        self.dataset = self.dataset and absolute_if_local(self.dataset)
        for name, source in self.sources.items():
            with about_source(name, source):
                (text := self.of_source(name)).make_paths_absolute()
            for key in source.reading_keys():
                setattr(source, key, getattr(text, key))

    def of_source(self, name: str) -> "TextConfig":
        """The config that reads one source by itself. Keys that it does not set are `data`'s."""
        own = self.sources[name].reading_keys()
        if own.keys() & {"val_path", "dataset_val_split"}:
            own.setdefault("val_fraction", TextConfig().val_fraction)
        return replace(self, sources={}, **own)

    def texts(self) -> dict[str, "TextConfig"]:
        """The config of each source or, without sources, this one; by its dotted key."""
        sources = {f"data.sources.{name}": self.of_source(name) for name in sorted(self.sources)}
        return sources or {"data": self}

    def apply_eval_flags(self, path: str | None, keys: dict[str, Any]) -> None:
        vars(self).update(keys)  # `eval` reads the text at `path` itself, with no training split

    def check(self, config: Config) -> None:
        if self.sources:
            return self._check_sources(config)
        check_held_out(self.val_path, self.val_fraction, TextConfig().val_fraction)
        check_encoding(self.encoding)
        if self.batch_size * self.seq_len > MAX_STEP_TOKENS:
            raise UsageError(
                f"A step of data.batch_size × data.seq_len is {self.batch_size * self.seq_len:,} "
                f"tokens, and the limit is {MAX_STEP_TOKENS:,}. Lower either."
            )
        self._check_url()
        self._check_dataset()

    def _check_sources(self, config: Config) -> None:
        for key in keys_of(self):
            is_place = key in ("path", "val_path", "url", "sha256") or key.startswith("dataset")
            if is_place and getattr(self, key) != getattr(TextConfig(), key):
                raise UsageError(
                    f"data.{key} has no effect beside data.sources. Set data.sources.NAME.{key}."
                )
        check_mixture(self.sources, config)
        for name, source in self.sources.items():
            with about_source(name, source):
                self.of_source(name).check(config)

    def _check_url(self) -> None:
        if self.url is not None and not re.fullmatch("[0-9a-f]{64}", self.sha256 or ""):
            raise UsageError("data.url needs data.sha256, in 64 lower-case hexadecimal digits.")
        if self.sha256 is not None and self.url is None:
            raise UsageError("data.sha256 checks a download. Set data.url too, or remove it.")
        if re.match(r"\w+://[^/?#]+@", self.url or ""):  # it would be stored with the run
            raise UsageError(
                "data.url holds a login. Download the file yourself and set data.path."
            )

    def _check_dataset(self) -> None:
        given = [key for key in keys_of(self) if getattr(self, key) != getattr(TextConfig(), key)]
        if self.dataset is None:
            if keys := [key for key in given if key.startswith("dataset_")]:
                raise UsageError(f"data.{keys[0]} needs data.dataset. Set that too, or remove it.")
            return
        if not self.dataset.strip():
            raise UsageError("data.dataset is empty. Give a name on huggingface.co, or a folder.")
        displaced = {"path": "dataset", "url": "dataset"}
        if self.val_path is None:
            displaced["encoding"] = "dataset"
        if self.dataset_val_split is not None:
            displaced |= {"val_path": "dataset_val_split", "val_fraction": "dataset_val_split"}
        for key, winner in displaced.items():
            if key in given:
                raise UsageError(f"data.{key} has no effect beside data.{winner}. Set only one.")
        if self.dataset_val_split == self.dataset_split:
            raise UsageError(
                "data.dataset_val_split is the split that is trained on. Name another."
            )


@dataclass
class SourceConfig(with_reading_keys(TextConfig)):  # type: ignore[misc]
    """`data.sources.NAME`"""


CHOICES = [TextConfig]


def check_held_out(val_path: str | None, val_fraction: float, default: float) -> None:
    if val_path is not None and val_fraction != default:
        raise UsageError("data.val_fraction has no effect beside data.val_path. Set only one.")


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise UsageError(
            f"data.encoding={encoding} is not a text encoding. Try utf-8, cp1252 or utf-16."
        ) from None
