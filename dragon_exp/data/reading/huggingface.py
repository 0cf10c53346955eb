"""Stream the rows of a Hugging Face data set or a Parquet file. Needs the `datasets` extra."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from dragon_exp.config.paths import user_path
from dragon_exp.data.config import TextConfig
from dragon_exp.errors import UsageError, suggest

_ROWS = 256  # read at once
_SAVED = ("state.json", "dataset_dict.json")  # what save_to_disk leaves in a folder

Record = dict[str, Any]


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


def split_rows(config: TextConfig, split: str) -> Iterator[Record]:
    """A split's rows in their stored order. They are streamed, not saved to disk."""
    with _reading(f"data.dataset={config.dataset}"), _glob_safe(local_folder(config)) as folder:
        yield from islice(_split_rows(config, split, folder), config.dataset_max_rows)


def _split_rows(config: TextConfig, split: str, folder: Path | None) -> Iterator[Record]:
    # Import names, not the module: a user's folder called `datasets` imports as an empty package.
    from datasets import load_dataset_builder, load_from_disk  # type: ignore[import-untyped]

    if folder and any((folder / name).is_file() for name in _SAVED):
        if config.dataset_config is not None:
            raise UsageError("A saved data set has no subsets. Remove data.dataset_config.")
        saved = load_from_disk(str(folder))
        rows = _pick(saved if isinstance(saved, dict) else {"train": saved}, split, config)
    else:
        name, revision = str(folder or config.dataset), config.dataset_revision
        builder = load_dataset_builder(name, config.dataset_config, revision=revision)
        if builder.name == "parquet" and builder.config.filters is None:
            # The library's own reader runs ahead by a whole file in memory, and if it is left
            # part way, its threads keep the process from exiting.
            from fsspec import url_to_fs  # type: ignore[import-untyped]

            for url in _pick(builder.config.data_files, split, config):
                files, path = url_to_fs(url)
                with files.open(path) as stream:
                    yield from _parquet_rows(stream, config)
            return
        rows = _pick(builder.as_streaming_dataset(), split, config)
    if wanted := _wanted(rows.column_names or [], config):
        rows = rows.select_columns(wanted)
    for batch in rows.with_format("arrow").iter(_ROWS):  # which decodes no image or sound
        yield from batch.to_pylist()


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


def parquet_rows(file: Path, config: TextConfig) -> Iterator[Record]:
    with _reading(str(file)), file.open("rb") as stream:
        yield from _parquet_rows(stream, config)


def _parquet_rows(stream: IO[bytes], config: TextConfig) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile  # type: ignore[import-untyped]

    table = ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
    columns = _wanted(table.schema_arrow.names, config)
    for batch in table.iter_batches(_ROWS, columns=columns, use_threads=False):
        yield from batch.to_pylist()


def _wanted(columns: list[str], config: TextConfig) -> list[str] | None:
    """The columns to read. If the fields are missing, None: all, so the error can list them."""
    pair = {config.prompt_field, config.completion_field}
    if config.text_field in columns or pair <= set(columns):
        return [name for name in columns if name == config.text_field or name in pair]
    return None


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except ImportError as error:
        raise UsageError(
            f"{what} needs the datasets extra ({error.name} cannot be imported). In the project's "
            'folder: pip install ".[datasets]"'
        ) from None
    except Exception as error:  # the libraries raise their own kinds, and plain ones
        reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        if reason.startswith("Config name is missing"):
            reason = "set data.dataset_config. " + reason.partition(" Example")[0]
        raise UsageError(f"Cannot read {what}: {reason}.") from None
