"""nanoGPT's meta.pkl: a vocabulary of single characters."""

import io
import pickle
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from dragon_exp.errors import UsageError

_MAX_BYTES = 2**25


class _PlainUnpickler(pickle.Unpickler):
    """Loads numbers, strings and containers. Anything else would need to import code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_characters(file: Path) -> dict[int, str]:
    """Each token's character. Empty if the file lists none."""
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it has over {_MAX_BYTES:,} bytes")
        meta = _PlainUnpickler(io.BytesIO(file.read_bytes())).load()
        listed = meta.get("itos") or {token: text for text, token in meta.get("stoi", {}).items()}
        characters = dict(enumerate(listed) if isinstance(listed, list) else listed)
        for token, text in characters.items():
            if type(token) is not int or not 0 <= token < 2**21 or len(text.encode().decode()) != 1:
                raise ValueError(f"its token {token!r:.20} is {text!r:.20}, not one character")
    except Exception as error:  # a damaged pickle raises almost anything
        raise UsageError(
            f"Cannot read {file} as nanoGPT's list of characters: {error}. Move it away, and name "
            "the tokenizer that wrote the tokens with data.tokenizer."
        ) from None
    return characters


def character_tokenizer(characters: dict[int, str]) -> Any:
    """A Hugging Face tokenizer with these tokens. It refuses any other character."""
    vocabulary = {character: token for token, character in sorted(characters.items())}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<none>"))
    made.decoder = tokenizers.decoders.Fuse()
    return made
