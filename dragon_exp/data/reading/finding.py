"""The files that a path or a glob names."""

import glob
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import DataConfig
from dragon_exp.config.sections import RunConfig
from dragon_exp.data.reading.report import say
from dragon_exp.data.reading.sources import CACHE_PARTS, cache_folder
from dragon_exp.errors import UsageError
from dragon_exp.runs.files import read_json
from dragon_exp.runs.folder import STATE_FILES


def find_files(pattern: str, key: str, config: DataConfig) -> list[Path]:
    """A file, a folder's files at any depth, or a glob's matches; sorted, and each once.

    Hidden files are left out, and so is what this program writes: runs and the cache.
    """
    if not pattern:
        raise UsageError(f"{key} is empty. Give a file, a folder or a glob.")
    path = user_path(pattern, key)
    # The part of the path that exists is taken literally, even if it has brackets.
    root = next(place for place in (path, *path.parents) if place.exists())
    if root == path and not path.is_dir():
        if not path.is_file():
            raise UsageError(f"{key}={pattern} is a pipe or a device. Save its content to a file.")
        return [path]
    parts = (*path.relative_to(root).parts, "**")
    if not root.is_dir():
        files = []
    elif config.reader_version == 1:
        files = _with_links_and_outputs(root, parts)
    else:
        cached = {cache_folder(config).resolve() / name for name in CACHE_PARTS}
        files = _each_once(root, {*_walk(root, parts, cached)})
    if not files:
        problem = "has no files" if root == path else "does not exist and matches no file"
        raise UsageError(f"{key}={pattern} {problem}. Give a file, a folder or a glob.")
    return sorted(files, key=lambda file: file.parts)


def _with_links_and_outputs(root: Path, parts: tuple[str, ...]) -> list[Path]:
    patterns = ("/".join(parts[:-1]), "/".join(parts))
    names = (name for p in patterns for name in glob.glob(p, root_dir=root, recursive=True))  # noqa: PTH207
    return [file for file in {root / name for name in names} if file.is_file()]


def _each_once(root: Path, found: set[Path]) -> list[Path]:
    """Of several ways to one file, the one without a link is kept."""
    real, targets = root.resolve(), {file: file.resolve() for file in found}
    ordered = sorted(found, key=lambda f: (targets[f] != real / f.relative_to(root), f.parts))
    files = [*{targets[file]: file for file in reversed(ordered)}.values()]
    if links := found - {*files}:
        say(f"Links to files that are read already, left out: {len(links):,}, first {min(links)}.")
    return files


def _walk(root: Path, pattern: tuple[str, ...], cached: set[Path]) -> Iterator[Path]:
    """The files that match. Unlike `glob`, this enters each folder once, so links cannot loop."""
    waiting, top = deque([(root, pattern)]), root.resolve()
    seen = set[tuple[Path, tuple[str, ...]]]()
    while waiting:
        folder, pattern = waiting.popleft()
        real = folder.resolve()
        leads_up = real != top and top.is_relative_to(real)
        is_ours = folder != root and (real in cached or _is_output(folder))
        if leads_up or is_ours or (real, pattern) in seen:
            continue
        seen.add((real, pattern))
        part, rest = pattern[0], pattern[1:]
        if part == "**" and rest:
            waiting.appendleft((folder, rest))
        for entry in _entries(folder):
            if not fnmatch(entry.name, part) or (entry.name[0] == "." and part[0] != "."):
                continue
            path = folder / entry.name
            if path.is_dir():  # a link waits, so that a folder is found by its own name first
                add = waiting.append if entry.is_symlink() else waiting.appendleft
                add((path, pattern if part == "**" else rest))
            elif path.is_file() and set(rest) <= {"**"}:
                yield path


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        say(f"Cannot list {folder}, so it is left out: {error.strerror}.")
        return []


def _is_output(folder: Path) -> bool:
    """Whether the folder is that of a run, a sweep or a bundle, or the default root of those."""
    if folder.name == RunConfig().root and (folder / "latest").is_symlink():
        return True
    for kind, name in {"run": "spec.json", **STATE_FILES}.items():
        with suppress(OSError, ValueError, TypeError):
            if f"{kind}_format" in read_json(folder / name):
                return True
    return False
