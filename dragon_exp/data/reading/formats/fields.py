"""Make a document of a record: choose its fields, and say which of them the loss counts."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dragon_exp.data.chat.conversations import (
    KNOWN_ROLES,
    Conversation,
    conversation_fields,
    conversation_of,
    is_messages,
)
from dragon_exp.data.config import TextConfig
from dragon_exp.data.contracts import IGNORE
from dragon_exp.data.reading.formats.json_records import Record
from dragon_exp.data.reading.report import Report
from dragon_exp.errors import UsageError

_PAIR = ("prompt", "completion")
_ALPACA = ("instruction", "output")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    text: str
    learned: bool = True  # False for a prompt, which is masked from the loss


class Block(NamedTuple):
    tokens: NDArray[Any]
    learned: NDArray[np.bool_] | None = None  # None when every token is
    starts: Sequence[int] = ()  # the places of the tokens that start a document


Document = Iterable[Piece] | Conversation | Block  # the last has another program's tokens


def wanted_fields(names: Collection[str], config: TextConfig) -> list[str]:
    """Those of a table's columns that `document_of` may read. Empty if they make no document."""
    pair = _pair(names, config)
    read = [config.text_field, *([*pair, _input_field(names, pair, config)] if pair else [])]
    if config.text_field not in names and not pair and _has_tokens(names, config):
        read = ["input_ids", "labels", "attention_mask"]
    elif chat := conversation_fields(names, config):
        read += chat
    elif pair or config.text_field in names:  # they may hold messages
        read += ["system", "tools"]
    return [name for name in names if name in read]


def document_of(record: Record, where: str, config: TextConfig, report: Report) -> Document:
    """A record without text gives a document without pieces."""
    has_text = config.text_field in record
    # A prompt or completion field that the user named wins over the text field.
    prefers_pair = (config.prompt_field, config.completion_field) != _PAIR or config.input_field
    pair = _pair(record, config) if prefers_pair or not record.get(config.text_field) else None
    if pair and has_text and record[pair[1]] is None:
        pair = None
    if fields := _message_fields(record, pair, config):
        return _conversation(record, fields, where, report)
    if pair:
        pieces = _prompt_and_completion(record, pair, where, config, report)
        if pieces and config.chat_template is not None:
            prompt = pieces[0].text.removesuffix("\n\n" * bool(_input_field(record, pair, config)))
            turns = [{"role": "user", "content": prompt}]
            turns.append({"role": "assistant", "content": pieces[1].text})
            return _conversation(record | {"messages": turns}, ["messages"], where, report)
    elif has_text:
        pieces = [Piece(_text(record, config.text_field, where, report))]
    elif _has_tokens(record, config):
        return _stored_tokens(record, where)
    else:
        raise UsageError(missing_fields(list(record), where, config))
    pieces = [piece for piece in pieces if piece.text]
    if not pieces:
        report.count("Records without text, left out", where)
    return pieces


def _message_fields(record: Record, pair: tuple[str, str] | None, config: TextConfig) -> list[str]:
    """The fields that hold the record's conversation, if it is one."""
    value = record[pair[1]] if pair else record.get(config.text_field)
    if is_messages(value):
        return [*pair] if pair else [config.text_field]
    is_absent = value is None and not _has_tokens(record, config)
    return conversation_fields(record, config)[:1] if is_absent else []


def _conversation(record: Record, fields: list[str], where: str, report: Report) -> Document:
    clean = partial(without_surrogates, where=where, report=report)
    conversation = conversation_of(record, fields, where, clean)
    if others := sum(each["role"] not in KNOWN_ROLES for each in conversation.messages):
        report.count("Messages with an unknown role, which are not learned", where, others)
    if not conversation.learned:
        report.count("Conversations without a turn of the assistant's, left out", where)
    return conversation if conversation.learned else []


def missing_fields(names: list[str], where: str, config: TextConfig) -> str:
    return (
        f"{where} has neither {config.text_field!r} nor both {config.prompt_field!r} and "
        f"{config.completion_field!r}; its fields are {[name[:40] for name in names[:12]]}. Set "
        "data.text_field, or data.prompt_field and data.completion_field."
    )


def _pair(names: Collection[str], config: TextConfig) -> tuple[str, str] | None:
    """The prompt's and the completion's field, if the record has both."""
    named = (config.prompt_field, config.completion_field)
    is_default = named == _PAIR and config.text_field == "text"
    for prompt, completion in (named, _ALPACA) if is_default else (named,):
        if prompt in names and completion in names:
            return prompt, completion
    return None


def _input_field(names: Collection[str], pair: tuple[str, str], config: TextConfig) -> str | None:
    """The field that follows the prompt. None if prompt and completion are joined as they are."""
    is_alpaca = pair[0] != config.prompt_field or (pair[0] == "instruction" and "input" in names)
    return config.input_field or ("input" if is_alpaca and pair[1] != "input" else None)


def _prompt_and_completion(
    record: Record, pair: tuple[str, str], where: str, config: TextConfig, report: Report
) -> list[Piece]:
    prompt, completion = (_text(record, name, where, report) for name in pair)
    if _is_null(record[pair[1]]):
        return []
    if name := _input_field(record, pair, config):
        if config.input_field and name not in record:
            raise UsageError(
                f"{where} has no field {name!r}; its fields are {list(record)[:12]}. Correct "
                "data.input_field."
            )
        paragraphs = filter(None, (prompt, _text(record, name, where, report)))
        prompt = "".join(f"{paragraph}\n\n" for paragraph in paragraphs)
    return [Piece(prompt, learned=False), Piece(completion)]


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas' null


def _text(record: Record, name: str, where: str, report: Report) -> str:
    value = record.get(name)
    if isinstance(value, str):
        return value if value.isascii() else without_surrogates(value, where, report)
    if _is_null(value):
        return ""
    if isinstance(value, int | float):
        return str(value).lower() if isinstance(value, bool) else str(value)
    raise UsageError(
        f"{where}: {name!r} must be text, not {value!r:.40}. Name a field that holds text, with "
        "data.text_field, data.prompt_field or data.completion_field."
    )


def without_surrogates(text: str, where: str, report: Report) -> str:
    """JSON can spell half of a character, as programs do that cut a string in an emoji."""
    try:
        text.encode()
    except UnicodeEncodeError:
        text, count = _SURROGATE.subn("\ufffd", text)
        report.count("Lone surrogates, replaced by U+FFFD", where, count)
    return text


def _has_tokens(names: Collection[str], config: TextConfig) -> bool:
    fields = (config.text_field, config.prompt_field, config.completion_field)
    return "input_ids" in names and fields == ("text", *_PAIR)


def _stored_tokens(record: Record, where: str) -> Block:
    """A row that was tokenized for the transformers library, without its padding."""
    tokens = record["input_ids"]
    columns = {"input_ids": tokens, "labels": record.get("labels")}
    columns["attention_mask"] = record.get("attention_mask")
    if not isinstance(columns["labels"], list):  # absent, or a class for the whole row
        columns["labels"] = tokens
    if columns["attention_mask"] is None and isinstance(tokens, list):
        columns["attention_mask"] = [1] * len(tokens)
    for name, ids in columns.items():
        is_whole = isinstance(ids, list) and all(type(n) is int and abs(n) < 2**32 for n in ids)
        if not is_whole or len(ids) != len(tokens):
            raise UsageError(
                f"{where}: {name!r} must be a list with a whole number for each token, not "
                f"{ids!r:.40}. Correct or remove that record."
            )
    ids, labels, attended = np.array(list(columns.values()), np.int64)
    learned = labels[attended != 0] != IGNORE
    return Block(ids[attended != 0], None if learned.all() else learned)
