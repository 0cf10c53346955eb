"""Read the tokens that other trainers wrote: nanoGPT, llm.c, Megatron, lit-gpt, NumPy and torch."""

import io
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dragon_exp.data.config import VOCABULARY_FILE, TextConfig
from dragon_exp.data.reading.characters import read_characters
from dragon_exp.data.reading.formats.fields import Block
from dragon_exp.data.reading.formats.files import compression_of, opened, suffix_of
from dragon_exp.data.reading.report import Report
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError

_TOKENS = 2**21  # read at once
_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # by the number that starts its header of 1 KiB
_DTYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Megatron's, lit-gpt's


class _Header(NamedTuple):
    size: int
    dtype: np.dtype[Any]
    tokens: int | None = None


def stored_tokens(
    file: Path, config: TextConfig, tokenizer: Tokenizer, report: Report
) -> Iterator[Block]:
    is_torch = suffix_of(file) == ".pt"
    for tokens in _tensor(file, report) if is_torch else _array(file, config, report):
        advice = "" if is_torch else " For a file without a header, also check data.token_dtype."
        refuse_foreign_tokens(tokens, str(file), config, tokenizer, advice)
        yield Block(tokens)


def refuse_foreign_tokens(
    tokens: NDArray[Any], source: str, config: TextConfig, tokenizer: Tokenizer, advice: str = ""
) -> None:
    if config.vocab_size is not None and tokenizer.definition is None:  # the BPE is not trained yet
        raise UsageError(
            f"{source} holds tokens, and data.tokenizer=bpe learns from text. Name the tokenizer "
            "that wrote them."
        )
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < tokenizer.vocab_size:
        raise UsageError(
            f"{source} has the token {tokens.min() if tokens.min() < 0 else tokens.max()}, but "
            f"data.tokenizer={config.tokenizer} has only {tokenizer.vocab_size}. Name the "
            f"tokenizer that wrote it; nanoGPT's is openai-community/gpt2.{advice}"
        )


def refuse_other_vocabulary(folder: Path, config: TextConfig, tokenizer: Tokenizer) -> None:
    """The ids in a folder with nanoGPT's list of characters must mean the same to `tokenizer`."""
    file = folder / VOCABULARY_FILE
    for token, character in (read_characters(file) if file.is_file() else {}).items():
        if token >= tokenizer.vocab_size or tokenizer.decode([token]) != character:
            raise UsageError(
                f"{file} says that the token {token} is {character!r}, which it is not for "
                f"data.tokenizer={config.tokenizer}. Set data.tokenizer={file}, or move that file "
                "away if it did not write these tokens."
            )


def index_header(file: Path) -> bytes:
    """The start of Megatron's index beside the file, which has the tokens' type. Or nothing."""
    index = file.with_name(file.name.removesuffix(compression_of(file))).with_suffix(".idx")
    if not index.is_file():
        return b""
    with opened(index, Report()) as (stream, _):
        start = stream.read(18)
    return start if start.startswith(b"MMIDIDX\0\0") and len(start) == 18 else b""


def _array(file: Path, config: TextConfig, report: Report) -> Iterator[NDArray[Any]]:
    with opened(file, report) as (stream, advance):
        stated, named = _header(file, stream), config.token_dtype
        header = stated or _Header(0, np.dtype(named or "uint16").newbyteorder("<"))
        if named and header.dtype.name != named:
            raise UsageError(
                f"{file} says that its tokens are {header.dtype.name}. Remove data.token_dtype."
            )
        _require_integers(header.dtype.kind in "iu", header.dtype.name, file)
        stream.seek(header.size)
        count, width = 0, header.dtype.itemsize
        while data := stream.read(_TOKENS * width):
            advance()
            if len(data) % width:
                raise UsageError(
                    f"{file} has an odd size for a file of {header.dtype.name} tokens. If it is "
                    "not cut short, set data.token_dtype to the type of its tokens."
                )
            tokens = np.frombuffer(data, header.dtype)
            if not (stated or named or count):
                _refuse_wider(tokens, file)
            count += len(tokens)
            yield tokens
    if header.tokens and count != header.tokens:
        raise UsageError(
            f"{file} has {count:,} tokens, and its header says {header.tokens:,}. Get it again."
        )


def _header(file: Path, stream: IO[bytes]) -> _Header | None:
    """What the file, or the index beside it, says of its tokens."""
    start = stream.read(24).ljust(24, b"\0")
    magic, _, count = struct.unpack_from("<3i", start)
    if magic in _LLM_C:
        return _Header(1024, np.dtype(_LLM_C[magic]), count)
    if start.startswith(b"LITPKDS"):
        return _Header(24, _coded(start[15], file), int.from_bytes(start[16:], "little"))
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_header(file, stream)
    if index := index_header(file):
        return _Header(0, _coded(index[17], file))
    if start.startswith(b"PK\x03\x04") or magic // 10_000 == 2024:  # llm.c's other files
        raise UsageError(
            f"{file} holds weights, an archive or another kind of data, not a stream of tokens. "
            "Leave it out with a glob. If torch.save wrote tokens to it, rename it to end in .pt."
        )
    return None


def _coded(code: int, file: Path) -> np.dtype[Any]:
    _require_integers(code in _DTYPE_CODES, f"the type number {code}", file)
    return np.dtype(_DTYPE_CODES[code])


def _numpy_header(file: Path, stream: IO[bytes]) -> _Header:
    stream.seek(0)
    start, npy = io.BytesIO(stream.read(2**14)), np.lib.format
    try:
        is_first = npy.read_magic(start) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_by_column, dtype = read(start)
    except Exception as error:  # NumPy lets the errors of Python's parser through
        raise UsageError(f"Cannot read {file}: {error}. Get the file again.") from None
    if is_by_column:
        raise UsageError(
            f"{file} is stored column by column. Save numpy.ascontiguousarray(tokens) instead."
        )
    return _Header(start.tell(), dtype, math.prod(shape))


def _refuse_wider(tokens: NDArray[Any], file: Path) -> None:
    """Read as uint16, a wider token is itself and then high bits that are nearly always 0."""
    if len(tokens) >= 16 and tokens[1::2].max() < 16 and tokens[::2].max() >= 16:
        is_high = tokens[1::2].any()  # such a token is at least 65,536
        if not is_high or tokens[::2].max() >= 2**12:
            wider = "uint32" if tokens[2::4].any() else "int64"
            raise UsageError(
                f"{file} has no header, and its tokens look like {wider}, not uint16. Set "
                f"data.token_dtype={wider}, or data.token_dtype=uint16 if that is what they are."
            )


def _require_integers(has_integers: bool, found: str, file: Path) -> None:
    if not has_integers:
        raise UsageError(
            f"{file} holds {found}, not whole numbers. Save the tokens as one array of integers, "
            "or leave the file out with a glob."
        )


def _tensor(file: Path, report: Report) -> Iterator[NDArray[Any]]:
    import torch

    try:
        tensor = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # torch raises many kinds, with advice to unpickle freely
        raise UsageError(
            f"{file} is damaged or compressed, or holds more than tensors. Save the tokens as one "
            "tensor with torch.save, or leave the file out with a glob."
        ) from None
    _require_integers(isinstance(tensor, torch.Tensor), f"a {type(tensor).__name__}", file)
    _require_integers("int" in str(tensor.dtype), str(tensor.dtype), file)
    for part in tensor.reshape(-1).split(_TOKENS):
        yield part.numpy()
    report.bytes_read += file.stat().st_size
