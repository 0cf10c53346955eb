"""Text to tokens and back: bytes, or a Hugging Face tokenizer."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
import tokenizers
from numpy.typing import NDArray

from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError, require_unicode
from dragon_exp.runs.stored import StoredModel


class Tokenizer(ABC):
    vocab_size: int
    definition: str | None  # what `restore_tokenizer` takes

    @overload
    def encode(self, texts: str) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]: ...
    def encode(self, texts: str | Sequence[str]) -> list[int] | list[NDArray[Any]]:
        """A text's tokens, or an array for each text of a list. No special token is added."""
        if isinstance(texts, str):
            return self.encode([texts])[0].tolist()
        try:
            return self._encode(texts)
        except (UnicodeEncodeError, TypeError):  # Hugging Face raises TypeError for a surrogate
            for text in texts:
                require_unicode(text, "The text")
            raise

    def decode(self, tokens: Sequence[int]) -> str:
        return self.decoder()([int(token) for token in tokens])

    @abstractmethod
    def _encode(self, texts: Sequence[str]) -> list[NDArray[Any]]: ...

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

    def _encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]

    def decoder(self) -> Callable[[Sequence[int]], str]:
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return lambda tokens: "".join(stream.step(self._inner, token) or "" for token in tokens)

    def count_bytes(self, tokens: NDArray[Any]) -> int:
        return len(self._inner.decode(tokens.tolist(), skip_special_tokens=True).encode())


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    if name == "bytes":
        return ByteTokenizer()
    path = user_path(name, "data.tokenizer")
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        if path.exists() or path.suffix == ".json":
            inner = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        else:
            inner = tokenizers.Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises plain Exceptions
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"Cannot load data.tokenizer={name}: {reason}. Give bytes, a name on huggingface.co, "
            "or the path of a tokenizer.json."
        ) from None
    return HuggingFaceTokenizer(inner)


def restore_tokenizer(definition: str | None) -> Tokenizer:
    """The tokenizer that a checkpoint or an export carries."""
    if definition is None:
        return ByteTokenizer()
    try:
        return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(definition))
    except Exception as error:  # the library raises plain Exceptions
        raise UsageError(f"The tokenizer stored with these weights is damaged: {error}.") from None


def tokenizer_for(name: str, source: StoredModel | None) -> Tokenizer:
    """The tokenizer stored with `source` if it has this name, or else a newly loaded one."""
    if source and source.config.data.tokenizer == name:
        return restore_tokenizer(source.tokenizer)
    return load_tokenizer(name)
