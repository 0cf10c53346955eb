"""Which files are trained on, and which are held out."""

import logging
import os
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from dragon_exp.data.config import VOCABULARY_FILE, FilesConfig, TextConfig
from dragon_exp.data.reading import version1
from dragon_exp.data.reading.finding import find_files
from dragon_exp.data.reading.formats.files import File, compression_of, format_of, suffix_of
from dragon_exp.data.reading.formats.huggingface import local_folder
from dragon_exp.data.reading.report import say
from dragon_exp.data.reading.sources import cache_folder, content_hash, download
from dragon_exp.errors import UsageError, listed

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "heldout", "holdout"), "val"),
    **dict.fromkeys(("dev", "devel"), "dev"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_VALIDATES = ("val", "dev", "eval")  # the first that a folder has; never the test split
_FILLERS = re.compile(r"(set|data|split|shard|part|of)s?$")
# train.py and test_model.py are not splits.
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|md|rst|sh|ya?ml|toml|[jt]sx?|[ch](pp|c)?|cu|rs|go|java|rb|log)"
)
_BESIDE_TOKENS = re.compile(rf".*\.idx|{VOCABULARY_FILE}|tokenizer.*|readme.*|license.*", re.I)


def corpus_files(config: TextConfig) -> tuple[list[Path], list[Path] | None]:
    """The files to train on, and those to validate on if they are separate."""
    if config.path is not None:
        return split_files(config)
    held_out = validation_files(config)
    if config.url is not None:
        return _without_held_out([download(config)], held_out, config), held_out
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return _without_held_out(library, held_out, config), held_out


def split_files(config: FilesConfig) -> tuple[list[Path], list[Path] | None]:
    """`corpus_files` for data.path."""
    assert config.path is not None
    held_out = validation_files(config)
    if config.reader_version == 1:
        return version1.split_files(config, held_out)
    files = data_files(config.path, "data.path", config)
    splits = by_split(files, config) if config.splits_by_name else {"train": files}
    if "train" not in splits:
        raise UsageError(
            f"data.path={config.path} has only files that are named as held out, such as "
            f"{files[0].name}. Give files to train on, or set data.splits_by_name=false."
        )
    if held_out is None and not config.is_given("val_fraction"):
        held_out = _validation_split(splits)
        if held_out:
            say(f"Validating on {listed(held_out, 1)}, by name.", logging.INFO)
    _say_left_out({*files} - {*splits["train"], *(held_out or [])})
    return _without_held_out(splits["train"], held_out, config), held_out


def dataset_files(split: str, config: TextConfig, files: list[File]) -> list[File]:
    """Those of a split's files that are read. The datasets library keeps too many in a folder."""
    if not (folder := local_folder(config)) or split != config.dataset_split:
        return files
    own = {file.resolve() for file in find_files(str(folder), "data.dataset", config)}
    kept = [file for file in files if isinstance(file, Path) and file.resolve() in own]
    if kept and config.splits_by_name and split == "train":
        training = by_split(kept, config).get("train", kept)
        _say_left_out({*kept} - {*training})
        kept = training
    if not kept:
        raise UsageError(f"data.dataset={folder} has no data of its own. Give another folder.")
    return [*_without_held_out(kept, validation_files(config), config)]


def _say_left_out(files: set[Path]) -> None:
    if files:
        say(
            f"Not named as the training split, so left out: {listed(sorted(files), 1)}. "
            "data.splits_by_name=false trains on every file."
        )


def validation_files(config: FilesConfig) -> list[Path] | None:
    """The files of data.val_path. Of a folder with all splits, those of the validation split."""
    if config.val_path is None:
        return None
    files = data_files(config.val_path, "data.val_path", config)
    if config.reader_version == 1 or not config.splits_by_name:
        return files
    return _validation_split(by_split(files, config)) or files


def data_files(pattern: str, key: str, config: FilesConfig) -> list[Path]:
    """`find_files`, without the files that only describe the token files beside them."""
    files = find_files(pattern, key, config)
    kept = [file for file in files if not _BESIDE_TOKENS.fullmatch(file.name)]
    has_tokens = any(format_of(file, config.format) == "tokens" for file in kept)
    return kept if has_tokens and config.reader_version != 1 else files


def _without_held_out(
    files: list[Path], held_out: Sequence[Path] | None, config: FilesConfig
) -> list[Path]:
    """The files that are neither held out nor a copy of a file that is."""
    if not held_out or config.reader_version == 1:
        return files
    cache, sizes = cache_folder(config), {file.stat().st_size for file in held_out}
    hashes = {content_hash(file, cache) for file in held_out}
    kept = [
        file
        for file in files
        if file.stat().st_size not in sizes or content_hash(file, cache) not in hashes
    ]
    if not kept:
        raise UsageError(
            "Every file to train on is also held out, or is a copy of one that is: "
            f"{listed(files, 1)}. Set data.val_path to other files, or give only "
            "data.path, which holds out data.val_fraction of itself."
        )
    resolved = {file.resolve() for file in held_out}
    if copies := [file for file in sorted({*files} - {*kept}) if file.resolve() not in resolved]:
        say(f"The same as a validation file, so left out: {listed(copies, 1)}.")
    return kept


def _validation_split(splits: dict[str, list[Path]]) -> list[Path] | None:
    return next((splits[name] for name in _VALIDATES if name in splits), None)


def by_split(files: Sequence[Path], config: FilesConfig) -> dict[str, list[Path]]:
    """The files of each split that their names or folders give. The rest are for training."""
    named = _named_splits(files)
    kinds = {format_of(file, config.format) for file in files if named[file] == "train"}
    # Beside the splits of a data set lie its README, its script and the text that it was made of.
    is_data_set = kinds and ("tokens" in kinds or {*named.values()} - {"train", None})
    suffixes = {suffix_of(file) for file in files if named[file] == "train"}
    splits: dict[str, list[Path]] = {}
    for file in files:
        is_other = is_data_set and suffix_of(file) not in suffixes
        splits.setdefault(named[file] or ("other" if is_other else "train"), []).append(file)
    return splits


def _named_splits(files: Sequence[Path]) -> dict[Path, str | None]:
    """A name with other words, such as turing_test.txt, needs a sign that it means a split."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    names = {file: _names(file.absolute().relative_to(root)) for file in files}
    shared = set.intersection(*({w for name in each for w in name} for each in names.values()))
    labels = {file: _label(names[file], shared) for file in files}
    has_splits = any(split in ("train", "val") for split, _ in labels.values())
    own_names = {each[-1] for each in names.values() if each}
    named: dict[Path, str | None] = {}
    for file, (split, is_alone) in labels.items():
        bare = tuple(word for word in (names[file] or [()])[-1] if word not in _SPLITS)
        is_sure = (is_alone or bare in own_names) and not _CODE.fullmatch(suffix_of(file))
        named[file] = split if has_splits or is_sure else None
    return named


def _names(path: Path) -> list[tuple[str, ...]]:
    """The words of each folder's name and of the file's. Of source code, only the top folder's."""
    suffix = suffix_of(path)
    if _CODE.fullmatch(suffix):
        return [_words(name) for name in path.parts[:-1][:1]]
    ending = compression_of(path) + ("" if suffix[1:] in _SPLITS else suffix)
    stem = path.name[: len(path.name) - len(ending)]
    words = _words(stem)
    is_title = " " in stem and format_of(path) == "text" and len(words) > 2
    return [*map(_words, path.parts[:-1]), () if is_title else words]


def _words(name: str) -> tuple[str, ...]:
    name = re.sub(r"(?i)(held|hold)[-_ ]out", "heldout", name)
    words = re.split(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", name)
    return tuple(filter(None, (_FILLERS.sub("", word.lower()) for word in words)))


def _label(names: list[tuple[str, ...]], shared: set[str]) -> tuple[str | None, bool]:
    """The split that a path names, and whether a name in it is that word alone."""
    found = []
    for depth, name in enumerate(names):
        words = [word for word in name if word not in shared]
        if splits := [_SPLITS[word] for word in words if word in _SPLITS]:
            # A word alone wins, then a held-out split, then the outer folder.
            is_alone = len(words) == 1
            found.append((is_alone, splits[-1] != "train", -depth, splits[-1]))
    return (max(found)[3], max(found)[0]) if found else (None, False)
