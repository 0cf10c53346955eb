"""The files or rows of a Hugging Face data set, and Parquet. Needs the `datasets` extra."""

import dataclasses
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from dragon_exp.config.paths import user_path
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.formats.fields import wanted_fields
from dragon_exp.data.reading.formats.files import File, format_of, suffix_of
from dragon_exp.data.reading.formats.json_records import Records
from dragon_exp.data.reading.report import Report
from dragon_exp.errors import UsageError, missing_extra, suggest

_ROWS = 256  # read at once
_SAVED = ("state.json", "dataset_dict.json")  # what save_to_disk leaves in a folder
# The fields of a builder's config that do not change how a file is parsed.
_NOT_OPTIONS = {"name", "version", "data_dir", "data_files", "description", "features"}


@dataclasses.dataclass(frozen=True)
class _HubFile:
    url: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name

    def __str__(self) -> str:
        return self.url

    def open(self, mode: str) -> IO[bytes]:
        # The library's own opener, which has the login and retries a dropped connection.
        from datasets.utils.file_utils import xopen  # type: ignore[import-untyped]

        return xopen(self.url, mode)


def local_folder(config: TextConfig) -> Path | None:
    """The folder that data.dataset names, if it is not a name on the hub."""
    assert config.dataset is not None
    path = user_path(config.dataset, "data.dataset")
    if path.is_dir():
        if config.dataset_revision is not None:
            raise UsageError(f"data.dataset={path} is a folder. Remove data.dataset_revision.")
        return path.resolve()
    if path.exists() or config.dataset.startswith((".", "~")) or path.is_absolute():
        raise UsageError(
            f"data.dataset={config.dataset} is not a folder. Give a data set's folder or its name "
            "on huggingface.co; for files, use data.path."
        )
    return None


@contextmanager
def open_split(config: TextConfig, split: str) -> Iterator[tuple[list[File] | None, Records]]:
    """A split's files, if this package can read them, and its rows as the library reads them.

    The library makes numbers of text such as `005`, and a row of each line of a text file. Its
    Parquet reader runs ahead by a whole file in memory, and if it is left part way, its threads
    keep the process from exiting. Either way the data is streamed, not saved to disk.
    """
    with _reading(f"data.dataset={config.dataset}"), _glob_safe(local_folder(config)) as folder:
        # Import names, not the module: a user's folder `datasets` imports as an empty package.
        from datasets import load_dataset_builder, load_from_disk  # type: ignore[import-untyped]

        if folder and any((folder / name).is_file() for name in _SAVED):
            if config.dataset_config is not None:
                raise UsageError("A saved data set has no subsets. Remove data.dataset_config.")
            saved = load_from_disk(str(folder))
            splits = saved if isinstance(saved, dict) else {"train": saved}
            yield None, _library_rows(lambda: splits, split, config)
            return
        name, revision = str(folder or config.dataset), config.dataset_revision
        builder = load_dataset_builder(name, config.dataset_config, revision=revision)
        urls = _pick(builder.config.data_files, split, config)
        files: list[File] = [_HubFile(url) if "://" in url else Path(url) for url in urls]
        rows = _library_rows(builder.as_streaming_dataset, split, config)
        yield files if _are_plain(files, builder) else None, rows


def _are_plain(files: list[File], builder: Any) -> bool:
    """Whether the files are of a known format, and the data set's card gives no option for it."""
    default = type(builder.config)(**{"sep": "\t"} if suffix_of(files[0]) == ".tsv" else {})
    options = {field.name for field in dataclasses.fields(default)} - _NOT_OPTIONS
    has_defaults = all(getattr(builder.config, name) == getattr(default, name) for name in options)
    return has_defaults and all(
        format_of(file) == builder.name and (builder.name != "text" or suffix_of(file) == ".txt")
        for file in files
    )


def _library_rows(
    splits: Callable[[], Mapping[Any, Any]], split: str, config: TextConfig
) -> Records:
    rows = _pick(splits(), split, config)
    if wanted := wanted_fields(rows.column_names or [], config):
        rows = rows.select_columns(wanted)
    batches = rows.with_format("arrow").iter(_ROWS)  # which decodes no image or sound
    for number, row in enumerate((row for each in batches for row in each.to_pylist()), start=1):
        yield f"{config.dataset}, {split}, row {number}", row


def _pick(splits: Mapping[Any, Any], split: str, config: TextConfig) -> Any:
    named = {str(name): part for name, part in splits.items()}
    if split not in named:
        raise UsageError(
            f"data.dataset={config.dataset} has no split {split}.{suggest(split, named)} Set "
            f"data.dataset_split or data.dataset_val_split to one of {', '.join(named)}; "
            "data.dataset_max_rows takes a part."
        )
    return named[split]


@contextmanager
def _glob_safe(folder: Path | None) -> Iterator[Path | None]:
    """The library reads a folder's path as a glob, so one with brackets is mirrored by links."""
    if folder is None or not re.search(r"[*?\[]|::", str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="dragon_exp-") as temporary:
        mirror = Path(temporary, "dataset")
        shutil.copytree(
            folder, mirror, copy_function=lambda file, link: Path(link).symlink_to(file)
        )
        yield mirror


def parquet_records(file: File, config: TextConfig, report: Report) -> Records:
    with _reading(str(file)), file.open("rb") as stream:
        from pyarrow.parquet import ParquetFile  # type: ignore[import-untyped]

        before, size, name, number = report.bytes_read, stream.seek(0, 2), str(file), 0
        table = ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
        # Without the fields, read all columns, so that the error can list them.
        columns = wanted_fields(table.schema_arrow.names, config) or None
        for batch in table.iter_batches(_ROWS, columns=columns, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                yield f"{name}, row {number}", row
            report.bytes_read = before + size * number // table.metadata.num_rows


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except ImportError as error:
        raise missing_extra(what, error.name, "datasets") from None
    except Exception as error:  # the libraries raise their own kinds, and plain ones
        reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        if reason.startswith("Config name is missing"):
            reason = "set data.dataset_config. " + reason.partition(" Example")[0]
        elif reason.startswith("No (supported) data files"):
            reason += ". To read a folder's files as they are, give it as data.path"
        raise UsageError(f"Cannot read {what}: {reason}.") from None
