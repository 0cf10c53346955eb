"""The tokenizer of `data=text`, which may depend on the data."""

from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.bpe import trained_bpe
from dragon_exp.data.reading.tokenizers import Tokenizer, tokenizer_for
from dragon_exp.runs.stored import StoredModel


def choose_tokenizer(config: TextConfig, source: StoredModel | None) -> Tokenizer:
    """`source` is the stored model that the run starts from. Its tokenizer is reused."""
    if config.vocab_size is None or not needs_new_bpe(config, source):
        return tokenizer_for(config.tokenizer_name(), source)
    trained = [name for name in sorted(config.sources) if config.sources[name].is_trained]
    return trained_bpe([*map(config.of_source, trained)] or [config], config.vocab_size)


def needs_new_bpe(config: TextConfig, source: StoredModel | None) -> bool:
    stored = getattr(source.config.data, "vocab_size", None) if source else None
    return config.vocab_size not in (None, stored)
