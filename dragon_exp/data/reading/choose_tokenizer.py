"""The tokenizer of `data=text` with its chat template. Both may come from a stored model."""

from dragon_exp.data.chat.template_files import (
    FoundTemplate,
    has_changed,
    named_template,
    own_template,
)
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.bpe import trained_bpe
from dragon_exp.data.reading.report import say
from dragon_exp.data.reading.tokenizers import Tokenizer, tokenizer_for
from dragon_exp.runs.stored import StoredModel


def choose_tokenizer(config: TextConfig, source: StoredModel | None) -> Tokenizer:
    """`source` is the stored model that the run starts from. Its tokenizer is reused."""
    name, template = config.tokenizer_name(), _given_template(config, source)
    if config.vocab_size is not None and needs_new_bpe(config, source):
        trained = [each for each in sorted(config.sources) if config.sources[each].is_trained]
        texts = [*map(config.of_source, trained)] or [config]
        tokenizer = trained_bpe(texts, config.vocab_size, template)
    else:
        tokenizer = tokenizer_for(name, source)
    if template:
        return tokenizer.with_template(*template)
    if not source or source.config.data.tokenizer != name:
        tokenizer.chat_template = None if config.vocab_size else own_template(name)
    return tokenizer


def needs_new_bpe(config: TextConfig, source: StoredModel | None) -> bool:
    stored = getattr(source.config.data, "vocab_size", None) if source else None
    return config.vocab_size not in (None, stored)


def stored_template(config: TextConfig, source: StoredModel | None) -> str | None:
    """The template that `source` carries, if it is the one that `config` names."""
    keys = ("tokenizer", "vocab_size", "chat_template")
    if source and all(getattr(source.config.data, k, None) == getattr(config, k) for k in keys):
        return source.chat_template
    return None


def _given_template(config: TextConfig, source: StoredModel | None) -> FoundTemplate | None:
    if (name := config.chat_template) is None:
        return None
    if (stored := stored_template(config, source)) is None:
        return named_template(name, config.tokenizer)
    if has_changed(name, stored):
        say(
            f"{name} has changed since the stored model was trained with it, and the stored "
            "template is used. To use the new one, copy it under another name."
        )
    return FoundTemplate(stored, [])
