"""A file's format, and its content as bytes or as text."""

import bz2
import codecs
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import PurePath
from typing import IO, Any, Protocol

from dragon_exp.data.config import Format
from dragon_exp.data.reading.report import Report, say
from dragon_exp.errors import UsageError

BLOCK = 2**16  # characters read at once
UNDECODABLE = "Bytes that data.encoding cannot decode, replaced by U+FFFD"
_MOST_UNDECODABLE = 1e-3  # of a corpus's characters; more than that means a wrong encoding
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".bin", ".npy", ".pt"), "tokens"),
    ".parquet": "parquet",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_STRAY = "\udfff"  # no decoder gives a lone surrogate, so this one can stand for a bad byte
# How such files start, when they are read as UTF-8.
_SIGNATURES = {
    f"\x1f{_STRAY}\x08": ".gz",
    f"({_STRAY}/{_STRAY}": ".zst",
    f"{_STRAY}7zXZ\0": ".xz",
    "BZh91AY&SY": ".bz2",
    "PAR1\x15": ".parquet",
}
_LEAVE_OUT = "leave it out with a glob such as 'texts/**/*.txt'"


class File(Protocol):
    """A `Path`, or a file on the hub."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Any) -> IO[bytes]: ...


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def _open_zstd(stream: IO[bytes]) -> Any:
    # `zstd --long=31`, which large corpora use, needs more than the default window.
    return _zstd().open(stream, options={_zstd().DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def compression_of(file: File) -> str:
    """The suffix that names the file's compression, or ''."""
    suffix = PurePath(file.name).suffix.lower()
    return suffix if suffix in _DECOMPRESSORS else ""


def suffix_of(file: File) -> str:
    """The suffix of the file as it would be decompressed."""
    return PurePath(file.name.lower().removesuffix(compression_of(file))).suffix


def format_of(file: File, named: Format | None = None) -> Format:
    """`named` is data.format, which wins over the suffix."""
    return named or _FORMATS.get(suffix_of(file), "text")


@contextmanager
def opened(file: File, report: Report) -> Iterator[tuple[IO[bytes], Callable[[], None]]]:
    """The decompressed content, and a function that tells `report` how much of it is read."""
    before, suffix = report.bytes_read, compression_of(file)
    errors: Any = (OSError, EOFError, zlib.error, lzma.LZMAError)
    errors += (_zstd().ZstdError,) if suffix.startswith(".zst") else ()
    try:
        with file.open("rb") as stored:

            def advance() -> None:
                report.bytes_read = before + stored.tell()

            with _DECOMPRESSORS[suffix](stored) if suffix else stored as stream:
                yield stream, advance
    except errors as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        advice = ""
        if isinstance(error, ConnectionError):
            advice = " Check the connection, and run the command again."
        elif suffix and not getattr(error, "errno", None):
            advice = " Get the file again, or correct its suffix."
        raise UsageError(f"Cannot read {file}: {reason}.{advice}") from None


def text_blocks(file: File, encoding: str, report: Report) -> Iterator[str]:
    """The file's text, with universal newlines. A few bytes that do not decode become U+FFFD."""
    with opened(file, report) as (stream, advance):
        reader, line, is_first = TextIOWrapper(stream, encoding, "dragon_exp.stray"), 1, True
        while text := _read_block(reader, file, encoding):
            advance()
            if is_first:
                _refuse_binary(text[:4096], file, encoding)
            report.characters += len(text)
            if _STRAY in text:
                first = line + text.count("\n", 0, text.index(_STRAY))
                report.count(UNDECODABLE, f"{file}, line {first}", text.count(_STRAY))
                refuse_wrong_encoding(report, encoding, unread=10**6)
                text = text.replace(_STRAY, "\ufffd")
            line, is_first = line + text.count("\n"), False
            yield text


def _read_block(reader: TextIOWrapper, file: File, encoding: str) -> str:
    try:
        return reader.read(BLOCK)
    except UnicodeError as error:  # UTF-16 and UTF-32 without a byte-order mark
        raise UsageError(
            f"{file} is not {encoding} text ({error}). Set data.encoding to its encoding, such as "
            "utf-8 or utf-16-le."
        ) from None


def refuse_wrong_encoding(report: Report, encoding: str, unread: int = 0) -> None:
    """`unread` is how many good characters may still follow."""
    strays = report.counts[UNDECODABLE]
    if strays > _MOST_UNDECODABLE * (report.characters + unread):
        file, _, line = report.first[UNDECODABLE].rpartition(", ")
        raise UsageError(
            f"{file} is not {encoding} text ({line}; {strays:,} of the {report.characters:,} "
            "characters read do not decode). Set data.encoding to its encoding, such as cp1252 or "
            f"utf-16, or {_LEAVE_OUT}."
        )


@contextmanager
def reading_alone(encoding: str) -> Iterator[Report]:
    """A report for a file that is not part of a corpus. Its notes are shown at the end."""
    yield (report := Report())
    refuse_wrong_encoding(report, encoding)
    for note in report.notes():
        say(note)


def _refuse_binary(start: str, file: File, encoding: str) -> None:
    for signature, suffix in _SIGNATURES.items():
        if start.startswith(signature):
            raise UsageError(f"{file} is a {suffix} file, not text. Add {suffix} to its name.")
    if "\0" not in start or len(_CONTROLS.findall(start)) <= max(2, len(start) // 100):
        return
    has_mark = start.startswith((_STRAY * 2, "ÿþ", "þÿ"))
    halves = [half.count("\0") / len(half) for half in (start[::2], start[1::2])]
    is_wide = (
        max(halves) > 0.5 and len(_CONTROLS.findall(start.replace("\0", ""))) < len(start) / 20
    )
    if has_mark or (is_wide and min(halves) < 0.1):
        wide = "utf-16" if has_mark else "utf-16-le" if halves[1] > halves[0] else "utf-16-be"
        raise UsageError(
            f"{file} is not {encoding} text, and looks like UTF-16. Set data.encoding={wide}."
        )
    raise UsageError(f"{file} is a binary file, not text. {_binary_advice(suffix_of(file))}")


def _binary_advice(suffix: str) -> str:
    if suffix in (".zip", ".tar", ".tgz", ".7z", ".rar"):
        return "Unpack it, and give the folder."
    if suffix in (".xlsx", ".xls", ".ods"):
        return "Save the sheet as CSV."
    if suffix in (".pdf", ".docx", ".doc", ".odt", ".epub"):
        return f"Save it as plain text, or {_LEAVE_OUT}."
    if suffix == ".arrow":
        return "Give its folder as data.dataset."
    if suffix in (".pkl", ".pickle", ".npz", ".h5", ".safetensors"):
        return f"If it holds tokens, save them with numpy.save. Otherwise {_LEAVE_OUT}."
    return f"If it holds tokens, set data.format=tokens. Otherwise {_LEAVE_OUT}."


def _mark_stray(error: Any) -> tuple[str, int]:
    return _STRAY, error.end


codecs.register_error("dragon_exp.stray", _mark_stray)
