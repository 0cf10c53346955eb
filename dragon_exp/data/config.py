"""The keys of `data=text`, and checks that other file-based data shares."""

import io
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from dragon_exp.config.fields import execution, keys_of, result
from dragon_exp.config.paths import absolute, absolute_if_local, user_path
from dragon_exp.config.schema import Config, DataConfig
from dragon_exp.data.source_keys import Source, about_source, check_mixture, with_reading_keys
from dragon_exp.errors import UsageError

MAX_STEP_TOKENS = 2**30  # their ids alone take 8 GiB
READER_VERSION = 2  # raise it whenever the same files and keys would give other tokens
VOCABULARY_FILE = "meta.pkl"  # nanoGPT's
SPLITS_BY_NAME = "Hold out the files with names such as val.jsonl or test/."

Format = Literal["text", "json", "csv", "parquet", "tokens"]


@dataclass
class FilesConfig(DataConfig):
    """Data that is read from the user's files."""

    reader_version: int | None = result(
        None,
        "The rules for reading files; null is the newest, or those that the run began with.",
        least=1,
        most=READER_VERSION,
        by_content=True,
    )

    # Keys that only some such data has.
    path = cast(str | None, None)
    val_path = cast(str | None, None)
    format = cast(Format | None, None)
    splits_by_name = False

    def is_given(self, key: str) -> bool:
        return bool(getattr(self, key) != getattr(type(self)(), key))

    def keep_reading_as(self, stored: DataConfig) -> None:
        # A run that stored no version began before there were two.
        self.reader_version = self.reader_version or stored.reader_version or 1

    def resolve(self, config: Config) -> None:
        self.reader_version = self.reader_version or READER_VERSION


@dataclass
class TextConfig(FilesConfig):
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
    splits_by_name: bool = result(True, SPLITS_BY_NAME, by_content=True)
    format: Format | None = result(
        None, "What the files hold; null goes by each file's suffix.", by_content=True
    )
    encoding: str = result("utf-8-sig", "Encoding of text, JSON and CSV.", by_content=True)
    delimiter: str | None = result(
        None, "Between the cells of CSV; null takes it from the header.", by_content=True
    )
    quoted: bool = result(True, "Double quotes around a cell of CSV are not text.", by_content=True)
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = result(
        None, "Of token files without a header; null is uint16.", by_content=True
    )
    tokenizer: str = result(
        "bytes",
        "`bytes`, `bpe` to train one, a Hugging Face name, or a tokenizer's file or folder.",
        by_content=True,
    )
    vocab_size: int | None = result(
        None, "Tokens in the vocabulary of `tokenizer=bpe`.", least=256, most=2**20
    )
    separator: str = result("\n\n", "Text between documents; `\\n` and `\\t` are understood.")
    text_field: str = result("text", "The field or column that holds a document.")
    prompt_field: str = result("prompt", "Without `text_field`: the part masked from the loss.")
    completion_field: str = result("completion", "Without `text_field`: the part learned.")
    input_field: str | None = result(None, "Follows the prompt; null is Alpaca's `input`.")
    chat_template: str | None = result(
        None,
        "For [conversations](conversations.md): a Jinja file, a chat model's name or folder, or "
        "`plain`; null is the tokenizer's.",
        by_content=True,
    )
    isolate_documents: bool = result(False, "Keep the [documents in a row](documents.md) apart.")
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
    replaced_by_eval_data = (*DataConfig.replaced_by_eval_data, "reader_version", "splits_by_name")

    def make_paths_absolute(self) -> None:
        self.path, self.val_path = absolute(self.path), absolute(self.val_path)
        self.cache_dir = absolute(self.cache_dir)
        if self.vocab_size is None:  # or it is `bpe`, even beside a folder of that name
            self.tokenizer = absolute_if_local(self.tokenizer, ["bytes"])
        if self.chat_template and not is_jinja(self.chat_template):
            self.chat_template = absolute_if_local(self.chat_template, ["plain"])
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

    def resolve(self, config: Config) -> None:
        super().resolve(config)
        self.tokenizer = self.tokenizer_name()

    def drop_history(self, step: int) -> None:
        for source in self.sources.values():
            source.drop_history(step)

    def add_history(self, step: int, parent: DataConfig) -> None:
        earlier = getattr(parent, "sources", {})
        if bool(earlier) != bool(self.sources):
            raise UsageError(
                "A fork keeps its place in each source, so it has data.sources only if its parent "
                "has. To start from the weights alone, use run.init_from."
            )
        for name in earlier.keys() - self.sources.keys():
            raise UsageError(f"A fork keeps each source. Set data.sources.{name}.weight=0.")
        for name, source in self.sources.items():
            source.add_history(step, earlier.get(name, Source(weight=0.0)))

    def tokenizer_name(self) -> str:
        """In place of `bytes`, the vocabulary that nanoGPT left beside its tokens."""
        if self.tokenizer != "bytes" or not self.path or self.reader_version == 1:
            return self.tokenizer
        path = user_path(self.path, "data.path")
        file = (path.parent if path.suffix == ".bin" else path) / VOCABULARY_FILE
        return str(file) if file.is_file() and any(file.parent.glob("*.bin")) else self.tokenizer

    def apply_eval_flags(self, path: str | None, keys: dict[str, Any]) -> None:
        vars(self).update(keys)  # `eval` reads the text at `path` itself, with no training split
        self.reader_version = self.reader_version if path is None else READER_VERSION

    def check(self, config: Config) -> None:
        self._check_bpe()
        if self.isolate_documents and not config.task.isolates_documents:
            raise UsageError(
                f"task={config.task.name} would ignore data.isolate_documents. Use task=lm or "
                "lm_stream, or remove the key."
            )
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
        self._check_reading(config)

    def _check_reading(self, config: Config) -> None:
        if self.path and config.run.dir:
            text, run = user_path(self.path, "data.path"), user_path(config.run.dir, "run.dir")
            if text.resolve() == run.resolve():
                raise UsageError("The run would read its own files. Choose another run.dir.")
        if self.delimiter is not None and not re.fullmatch(r'[^"\r\n]', unescape(self.delimiter)):
            raise UsageError("data.delimiter must be one character, such as ; or | or \\t.")
        newer = ("format", "delimiter", "quoted", "token_dtype", "input_field", "vocab_size")
        for key in (
            (*newer, "chat_template", "isolate_documents") if self.reader_version == 1 else ()
        ):
            if self.is_given(key):
                raise UsageError(f"data.reader_version=1 has no data.{key}. Remove either.")

    def _check_bpe(self) -> None:
        if self.vocab_size is not None and self.tokenizer != "bpe":
            raise UsageError("data.vocab_size is for data.tokenizer=bpe. Set that, or remove it.")
        if self.tokenizer == "bpe" and self.vocab_size is None and not user_path("bpe").exists():
            raise UsageError("data.tokenizer=bpe needs its size, such as data.vocab_size=8192.")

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
            displaced["format"] = "dataset"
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


def unescape(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def is_jinja(text: str) -> bool:
    return "{%" in text or "{{" in text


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
