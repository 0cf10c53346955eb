"""Text to tokens and back: bytes, a Hugging Face tokenizer, or a SentencePiece model."""

import base64
import codecs
import copy
import json
import os
import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, overload

import numpy as np
import tokenizers
from numpy.typing import NDArray

from dragon_exp.config.paths import user_path
from dragon_exp.data.config import VOCABULARY_FILE
from dragon_exp.data.reading.characters import character_tokenizer, read_characters
from dragon_exp.errors import UsageError, require_unicode
from dragon_exp.runs.stored import StoredModel

MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")  # such as <|endoftext|>, </s> or [SEP]
_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", VOCABULARY_FILE)  # in a folder
_SENTENCEPIECE = "sentencepiece"  # the key of its model in a definition

Span = tuple[int, int]  # from a start up to an end
Spanned = tuple[NDArray[Any], list[Span]]  # tokens, and spans of them


def cores() -> int:
    """Those that this process may use, which under SLURM are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Tokenizer(ABC):
    vocab_size: int
    definition: str | None  # what `restore_tokenizer` takes
    chat_template: str | None = None  # as Jinja
    added: int = 0  # the tokens that `with_template` has added to the vocabulary
    is_just_trained = False  # if so, training it has filled the token cache in this command

    def with_template(self, template: str | None, special: Sequence[str] = ()) -> "Tokenizer":
        """A tokenizer that has this chat template, and the special tokens that it writes."""
        changed = self._with_special(special)
        changed.chat_template, changed.added = template, changed.vocab_size - self.vocab_size
        return changed

    def _with_special(self, tokens: Sequence[str]) -> "Tokenizer":
        return copy.copy(self)  # bytes spell them out

    @overload
    def encode(self, texts: str) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]: ...
    def encode(self, texts: str | Sequence[str]) -> list[int] | list[NDArray[Any]]:
        """A text's tokens, or an array for each text of a list. No special token is added."""
        with self._explaining([texts] if isinstance(texts, str) else texts):
            return self._encode_one(texts) if isinstance(texts, str) else self._encode(texts)

    def encode_spans(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[Spanned]:
        """Each text's tokens, and for each span of characters the tokens wholly inside it."""
        with self._explaining([text for text, _ in texts]):
            return self._encode_spans(texts)

    def encode_continuation(self, text: str) -> list[int]:
        """The tokens of text that follows other text, so without a marker of a text's start."""
        for before in ".0a":
            try:
                own, both = self.encode(before), self.encode(before + text)
            except UsageError:  # a vocabulary of characters may lack either
                continue
            if both[: len(own)] == own:
                return both[len(own) :]
        return self.encode(text)

    @contextmanager
    def _explaining(self, texts: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except Exception:  # the libraries raise several kinds, and plain ones
            for text in texts:
                require_unicode(text, "The text")
            for character in sorted({*"".join(texts)}):
                try:
                    self._encode_one(character)
                except Exception:
                    raise UsageError(
                        f"The tokenizer has no token for {character!r}. Remove that character from "
                        "the text, or from data.separator."
                    ) from None
            raise

    def decode(self, tokens: Sequence[int]) -> str:
        return self.decoder()([int(token) for token in tokens])

    def _encode_one(self, text: str) -> list[int]:
        return self._encode([text])[0].tolist()

    @abstractmethod
    def _encode(self, texts: Sequence[str]) -> list[NDArray[Any]]: ...

    @abstractmethod
    def _encode_spans(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[Spanned]: ...

    @abstractmethod
    def decoder(self) -> Callable[[Sequence[int]], str]:
        """A function that takes tokens as they come and returns the text they complete."""

    @abstractmethod
    def count_bytes(self, tokens: NDArray[Any]) -> int:
        """The length of these tokens as UTF-8. Special tokens have none."""


class ByteTokenizer(Tokenizer):
    vocab_size = 256
    definition: str | None = None

    def _encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]

    def _encode_spans(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[Spanned]:
        return [
            (
                np.frombuffer(text.encode(), dtype=np.uint8),
                [(len(text[:start].encode()), len(text[:end].encode())) for start, end in spans],
            )
            for text, spans in texts
        ]

    def decoder(self) -> Callable[[Sequence[int]], str]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return lambda tokens: decoder.decode(bytes(tokens))

    def count_bytes(self, tokens: NDArray[Any]) -> int:
        return len(tokens)


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, inner: Any) -> None:
        # Many tokenizer files ask for these, which would silently cut or pad a corpus.
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self.vocab_size: int = max(inner.get_vocab().values()) + 1
        self.definition: str | None = inner.to_str()
        if getattr(inner.model, "dropout", None):  # it would give other tokens each time
            inner.model.dropout = None

    def _with_special(self, tokens: Sequence[str]) -> Tokenizer:
        known = {each.content for each in self._inner.get_added_tokens_decoder().values()}
        if not (missing := [token for token in tokens if token not in known]):
            return copy.copy(self)
        inner = tokenizers.Tokenizer.from_str(str(self.definition))
        inner.add_special_tokens(missing)
        return HuggingFaceTokenizer(inner)

    def _encode_one(self, text: str) -> list[int]:
        # Unlike a batch, this does not wait for the library's threads.
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def _encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]

    def _encode_spans(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[Spanned]:
        encodings = self._inner.encode_batch([text for text, _ in texts], add_special_tokens=False)
        return [
            (np.array(encoding.ids, dtype=np.uint32), _tokens_inside(spans, encoding.offsets))
            for encoding, (_, spans) in zip(encodings, texts, strict=True)
        ]

    def decoder(self) -> Callable[[Sequence[int]], str]:
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        # The library decodes a run of byte tokens as a whole. One stray byte would then change
        # text that the stream has returned already, and the stream would raise.
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        raw, started = self._raw_bytes, False

        def decode(token: int) -> str:
            nonlocal started
            is_first, started = not started, True
            if token not in raw:
                return utf8.decode(b"", final=True) + (stream.step(self._inner, token) or "")
            if is_first:  # or the stream would take the next word for the first, and drop its space
                stream.step(self._inner, self._inner.token_to_id("<0x41>"))
            return utf8.decode(raw[token])

        if not raw:
            return lambda tokens: "".join(stream.step(self._inner, each) or "" for each in tokens)
        return lambda tokens: "".join(map(decode, tokens))

    @cached_property
    def _raw_bytes(self) -> dict[int, bytes]:
        """The tokens that stand for one byte each, if the tokenizer falls back to bytes."""
        ids = {self._inner.token_to_id(f"<0x{byte:02X}>"): bytes([byte]) for byte in range(256)}
        letter = self._inner.token_to_id("<0x41>")
        falls_back = letter is not None and self._inner.decode([letter], False) == "A"
        return {i: byte for i, byte in ids.items() if i is not None} if falls_back else {}

    def count_bytes(self, tokens: NDArray[Any]) -> int:
        return len(self._inner.decode(tokens.tolist(), skip_special_tokens=True).encode())


class SentencePieceTokenizer(Tokenizer):
    """As with a Hugging Face tokenizer, the text of a special token such as </s> is that token."""

    def __init__(self, model: bytes, added: Sequence[str] = ()) -> None:
        from sentencepiece import SentencePieceProcessor

        self._inner: Any = SentencePieceProcessor(model_proto=model)
        self.model, self.added_tokens = model, added
        self.definition = json.dumps(
            {_SENTENCEPIECE: base64.b64encode(model).decode()} | ({"added": added} if added else {})
        )
        pieces = self._inner.id_to_piece([*range(self._inner.vocab_size())])
        self.vocab_size: int = len(pieces) + len(added)
        self._special = {piece: i for i, piece in enumerate(pieces) if self._inner.is_control(i)}
        self._special |= {token: i for i, token in enumerate(added, start=len(pieces))}
        longest_first = map(re.escape, sorted(self._special, key=len, reverse=True))
        self._split = re.compile(f"({'|'.join(longest_first) or '(?!)'})").split
        self._bytes = [
            bytes.fromhex(piece[3:5])
            if self._inner.is_byte(i)
            else piece.replace("▁", " ").encode()
            for i, piece in enumerate(pieces)
        ] + [token.encode() for token in added]

    def _with_special(self, tokens: Sequence[str]) -> Tokenizer:
        inner = self._inner
        missing = [t for t in tokens if t not in self._special and inner.id_to_piece(inner[t]) != t]
        return SentencePieceTokenizer(self.model, [*self.added_tokens, *missing])

    def _encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return [
            np.concatenate([[self._special[p]] if found is None else found for p, found in parts])
            for parts in self._encode_parts(texts, "numpy")
        ]

    def _encode_spans(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[Spanned]:
        encoded, result = self._encode_parts([text for text, _ in texts], "offset_mapping"), []
        for parts, (_, spans) in zip(encoded, texts, strict=True):
            tokens, offsets, at = [], [], 0
            for part, found in parts:
                found = found or {"ids": [self._special[part]], "offsets": [(0, len(part))]}
                tokens += found["ids"]
                # Each byte of a character but its last has an empty span at the character's start.
                offsets += [
                    (at + start, at + max(end, start + 1)) for start, end in found["offsets"]
                ]
                at += len(part)
            result.append((np.array(tokens, dtype=np.uint32), _tokens_inside(spans, offsets)))
        return result

    def _encode_parts(self, texts: Sequence[str], form: str) -> list[list[tuple[str, Any]]]:
        """Each text's special tokens, with None, and the parts between them, encoded in `form`."""
        split = [self._split(text) for text in texts]
        plain = [part for parts in split for part in parts[::2]]
        threads = max(1, min(cores(), len(plain)))
        found = iter(plain and self._inner.encode(plain, return_type=form, num_threads=threads))
        return [[(p, None if i % 2 else next(found)) for i, p in enumerate(each)] for each in split]

    def decoder(self) -> Callable[[Sequence[int]], str]:
        utf8, started = codecs.getincrementaldecoder("utf-8")(errors="replace"), False

        def decode(tokens: Sequence[int]) -> str:
            nonlocal started
            data = b"".join(self._bytes[token] for token in tokens)
            if len(tokens) and not started:  # the model may have put a space before the text
                started, token = True, int(tokens[0])
                first = "" if token in self._special.values() else self._inner.decode([token])
                data = data if first.startswith(" ") else data.removeprefix(b" ")
            return utf8.decode(data)

        return decode

    def count_bytes(self, tokens: NDArray[Any]) -> int:
        is_text = ~np.isin(tokens, [*self._special.values()])
        return len(self.decode(tokens[is_text].tolist()).encode())


def _tokens_inside(spans: Sequence[Span], offsets: Sequence[Span]) -> list[Span]:
    def first_character(offset: Span) -> int:  # a space that was trimmed off has an empty span
        return max(0, min(offset[0], offset[1] - 1))

    return [
        (bisect_left(offsets, a, key=first_character), bisect_right(offsets, b, key=itemgetter(1)))
        for a, b in spans
    ]


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    if name == "bytes":
        return ByteTokenizer()
    file = path = user_path(name, "data.tokenizer")
    if path.is_dir():
        file = next((path / each for each in _FILES if (path / each).is_file()), path / _FILES[0])
    try:
        if path.exists() or path.suffix in (".json", ".model", ".pkl"):
            return _from_file(file)
        return HuggingFaceTokenizer(tokenizers.Tokenizer.from_pretrained(name))
    except UsageError:
        raise
    except Exception as error:  # the libraries raise plain Exceptions
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"Cannot load data.tokenizer={name}: {reason}. Give bytes, bpe, a name on "
            "huggingface.co, or the path of a tokenizer.json or a SentencePiece model."
        ) from None


def _from_file(file: Path) -> Tokenizer:
    if file.suffix == ".pkl":
        if not (characters := read_characters(file)):
            raise UsageError(
                f"{file} lists no characters. Name the tokenizer that wrote the tokens beside it "
                "with data.tokenizer; nanoGPT's is openai-community/gpt2."
            )
        return HuggingFaceTokenizer(character_tokenizer(characters))
    content = file.read_bytes()
    if file.suffix == ".json" or re.match(rb'(\xef\xbb\xbf)?\s*{\s*"', content):
        return _from_definition(content.decode("utf-8-sig"))
    try:
        return SentencePieceTokenizer(content)
    except (RuntimeError, ValueError):
        raise ValueError("it is neither JSON nor a SentencePiece model") from None


def _from_definition(definition: str) -> Tokenizer:
    if definition.startswith(f'{{"{_SENTENCEPIECE}"'):
        parts = json.loads(definition)
        return SentencePieceTokenizer(
            base64.b64decode(parts[_SENTENCEPIECE]), parts.get("added", ())
        )
    return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(definition))


def restore_tokenizer(definition: str | None) -> Tokenizer:
    """The tokenizer that a checkpoint or an export carries."""
    if definition is None:
        return ByteTokenizer()
    try:
        return _from_definition(definition)
    except Exception as error:  # the libraries raise plain Exceptions
        raise UsageError(f"The tokenizer stored with these weights is damaged: {error}.") from None


def stored_tokenizer(source: StoredModel) -> Tokenizer:
    tokenizer = restore_tokenizer(source.tokenizer)
    tokenizer.chat_template = source.chat_template
    return tokenizer


def tokenizer_for(name: str, source: StoredModel | None) -> Tokenizer:
    """The tokenizer stored with `source` if it has this name, or else a newly loaded one."""
    if source and source.config.data.tokenizer == name:
        return stored_tokenizer(source)
    return load_tokenizer(name)
