"""The cache's folder, the hashes of files, and the file that data.url names."""

import hashlib
import http.client
import shutil
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import urlsplit

import platformdirs

from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import DataConfig
from dragon_exp.data.config import TextConfig
from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.files import read_json, replacing, write_json

T = TypeVar("T")
NOTES = "notes"  # the folder in the cache where `disk_cached` keeps its results
CACHE_PARTS = ("tokens", "downloads", "bpe", "features", NOTES)
LARGE = 2**26  # bytes; the hash of a file this large is cached


def cache_folder(config: DataConfig) -> Path:
    if config.cache_dir is None:
        return platformdirs.user_cache_path("dragon_exp")
    return user_path(config.cache_dir, "data.cache_dir")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(text: str) -> str:
    """For fingerprints and the cache's keys, which are stored, so it must not change."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def content_hash(file: Path, cache: Path) -> str:
    """A file's SHA-256, cached on disk if the file is large."""
    try:
        if file.stat().st_size < LARGE:
            return sha256(file)
        return disk_cached("sha256", [file], cache, lambda: sha256(file))
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None


def disk_cached(key: str, files: Sequence[Path], cache: Path, compute: Callable[[], T]) -> T:
    """Cache `compute()` as JSON, for other ranks and launches, until one of `files` changes."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    identity = [key, *((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats)]
    note = cache / NOTES / f"{short_hash(repr(identity))}.json"
    with suppress(OSError, ValueError):
        return read_json(note)
    found = compute()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, found)
    return found


def is_downloaded(config: TextConfig) -> bool:
    file = _download_path(config)
    return file.is_file() and content_hash(file, cache_folder(config)) == config.sha256


def _download_path(config: TextConfig) -> Path:
    name = PurePosixPath(urlsplit(config.url or "").path).name
    return cache_folder(config) / "downloads" / f"{config.sha256}-{name}"


def download(config: TextConfig) -> Path:
    assert config.url is not None
    file = _download_path(config)
    if is_downloaded(config):
        return file
    log.info(f"Downloading {config.url}")
    advice = "Get the file another way and pass data.path=FILE."
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            with urllib.request.urlopen(config.url, timeout=20) as reply, partial.open("wb") as out:
                shutil.copyfileobj(reply, out)
            if (found := sha256(partial)) != config.sha256:
                raise ValueError(f"its SHA-256 is {found}, not data.sha256")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UsageError(f"Cannot download {config.url}: {error}. {advice}") from None
    return file
