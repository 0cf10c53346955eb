"""Records that hold a conversation: OpenAI's `messages`, or ShareGPT's `conversations`."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dragon_exp.data.chat.template import ChatTemplate, Message
from dragon_exp.data.config import TextConfig
from dragon_exp.errors import UsageError, errors_prefixed

_FIELDS = ("messages", "conversations", "conversation")
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    "observation": "tool",
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    learned: list[int]  # the places of the messages that the loss counts
    tools: Any
    where: str

    def pieces(self, template: ChatTemplate) -> Iterator[tuple[str, bool]]:
        """The text in parts, each with whether it is learned."""
        with errors_prefixed(self.where):
            text, spans = template.with_turns(self.messages, self.learned, self.tools)
        done = 0
        for start, end in spans:
            start = max(start, done)  # two turns in a row may share a marker
            yield from ((text[done:start], False), (text[start:end], True))
            done = max(done, end)
        yield text[done:], False


def conversation_fields(names: Collection[str], config: TextConfig) -> list[str]:
    """The column that holds conversations and those that go with it, or none."""
    is_default = not any(map(config.is_given, ("prompt_field", "completion_field", "input_field")))
    holders = [name for name in _FIELDS if name in names and config.text_field == "text"]
    return [*holders[:1], "system", "tools"] if holders and is_default else []


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def conversation_of(
    record: dict[str, Any], fields: Iterable[str], where: str, clean: Callable[[str], str]
) -> Conversation:
    """Join the messages of `fields`. The assistant's turns in the last field are learned.

    Every text goes through `clean`.
    """
    messages, first_learned = list[Message](), 0
    for name in fields:
        listed, first_learned = _cleaned(_decoded(record[name]), clean) or [], len(messages)
        if not isinstance(listed, list):
            raise UsageError(
                f"{where}: {name!r} must be a list of messages, not {listed!r:.40}. Correct that "
                f"record, or set data.text_field={name} if the field holds plain text."
            )
        messages += [_message(each, f"{where}, message {n}") for n, each in enumerate(listed, 1)]
    system, tools = _cleaned([record.get("system"), _decoded(record.get("tools"))], clean)
    if system and isinstance(system, str) and all(each["role"] != "system" for each in messages):
        messages.insert(0, {"role": "system", "content": system})
        first_learned += 1
    learned = [
        place
        for place, each in enumerate(messages)
        if place >= first_learned and each["role"] == "assistant" and each.get("weight") != 0
    ]
    return Conversation(messages, learned, tools or None, where)


def _cleaned(value: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else clean(value)
    if isinstance(value, dict):
        return {_cleaned(key, clean): _cleaned(each, clean) for key, each in value.items()}
    return [_cleaned(each, clean) for each in value] if isinstance(value, list) else value


def _decoded(value: Any) -> Any:
    """A cell of a table holds a list as JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _message(given: Any, where: str) -> Message:
    keys = given.keys() if isinstance(given, dict) else set()
    role_key, text_key = ("from", "value") if "from" in keys else ("role", "content")
    has_content = keys & {text_key, "tool_calls"}
    if not has_content or not isinstance(given.get(role_key), str):
        raise UsageError(
            f"{where} must have a role and a content, or a from and a value. It is {given!r:.60}."
        )
    role = given[role_key].strip().lower()
    # Parquet gives every message the keys of all, and templates ask whether a key is there.
    rest = {k: v for k, v in given.items() if v is not None and k not in (role_key, text_key)}
    return {"role": _ROLES.get(role, role), "content": _content(given.get(text_key), where)} | rest


def _content(value: Any, where: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in value
    ):
        return "".join(part["text"] for part in value)
    raise UsageError(f"{where} must be text, not {value!r:.60}. Correct or remove that record.")
