"""Write a conversation as text with a Jinja chat template, and find the assistant's turns in it.

Templates come from strangers' repositories and runs, so they are rendered in Jinja's sandbox. The
settings are those of transformers' `apply_chat_template`, so that the text is the same.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dragon_exp.errors import UsageError

MAX_CHARACTERS = 2**26  # of one conversation
PLAIN = (
    "{% for message in messages %}"
    "<|{{ message.role }}|>\n{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
_TODAY = datetime(2025, 1, 1)  # what a template is told, so that its text is the same on any day
# Lone surrogates, which no message holds.
_GENERATED, _CONTENT = "\ud800", "\ud801"

Message = dict[str, Any]
Span = tuple[int, int]


class ChatTemplate:
    def __init__(self, text: str) -> None:
        try:
            parsed = _environment().parse(text)
            self._template = _environment().from_string(text)
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise UsageError(
                f"The chat template is not valid Jinja: {str(error).rstrip('.')}, in line "
                f"{getattr(error, 'lineno', 1)}. Correct it, or set data.chat_template=plain."
            ) from None
        self.variables = meta.find_undeclared_variables(parsed)

    def render(
        self, messages: Sequence[Message], tools: Any = None, add_generation_prompt: bool = False
    ) -> str:
        return self._render(messages, tools, add_generation_prompt).replace(_GENERATED, "")

    def _render(self, messages: Sequence[Message], tools: Any, add_prompt: bool) -> str:
        given = {"tools": tools, "documents": None, "add_generation_prompt": add_prompt}
        parts, length = [], 0
        try:
            for part in self._template.generate(messages=messages, **given):
                parts.append(part)
                if (length := length + len(part)) > MAX_CHARACTERS:
                    _raise(f"it writes over {MAX_CHARACTERS:,} characters")
        except Exception as error:  # a template may fail in any way
            reason = str(error).rstrip(".") or type(error).__name__
            raise UsageError(
                f"The chat template fails: {reason:.300}. Correct the conversation, or set another "
                "data.chat_template."
            ) from None
        return "".join(parts)

    def with_turns(
        self, messages: Sequence[Message], turns: Sequence[int], tools: Any = None
    ) -> tuple[str, list[Span]]:
        """The text, and the span in it of each message in `turns`, including its end marker."""
        parts = self._render(messages, tools, False).split(_GENERATED)
        whole = "".join(parts)
        if len(parts) > 1 and len(turns) == sum(each["role"] == "assistant" for each in messages):
            ends = list(accumulate(map(len, parts)))
            return whole, list(zip(ends[:-1:2], ends[1::2], strict=True))
        return whole, [self._find_turn(whole, messages, turn, tools) for turn in turns]

    def _find_turn(self, whole: str, messages: Sequence[Message], turn: int, tools: Any) -> Span:
        """A turn is the text that it adds to the prompt which asks for it."""
        prompt = self.render(messages[:turn], tools, True) if turn else None
        answered = whole if turn == len(messages) - 1 else self.render(messages[: turn + 1], tools)
        if prompt is not None and answered.startswith(prompt) and whole.startswith(answered):
            return len(prompt), len(answered)
        # Some templates write the last turn in a way of its own. Look for the content instead.
        marked = [*messages[:turn], messages[turn] | {"content": _CONTENT}, *messages[turn + 1 :]]
        before, found, after = self.render(marked, tools).partition(_CONTENT)
        if not found or not whole.endswith(after):
            raise UsageError(
                f"Cannot find message {turn + 1} in what the chat template writes. In a copy of "
                "it, put {% generation %} and {% endgeneration %} around the assistant's turns, "
                "and set data.chat_template to that file."
            )
        ending = self.render(marked[: turn + 1], tools).partition(_CONTENT)[2]
        if not after.startswith(ending):  # keep the whole markers that both have
            ending = re.sub(r"[^\s>\]]*\Z", "", _shared_start(ending, after))
        start = _shared_start(prompt if prompt and whole.startswith(prompt) else before, whole)
        return len(start), len(whole) - len(after) + len(ending)

    @cached_property
    def end_of_turn(self) -> str:
        """What the assistant writes after an answer."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _CONTENT}]
        text, spans = self.with_turns(messages, [1])
        return text[: spans[-1][1]].partition(_CONTENT)[2]


def _shared_start(a: str, b: str) -> str:
    return os.path.commonprefix([a, b])  # noqa: RUF071 (these are texts, not paths)


@lru_cache(maxsize=8)
def compiled(text: str | None) -> ChatTemplate:
    """A tokenizer's template, or the plain one if it has none."""
    return ChatTemplate(text or PLAIN)


class _Generation(Extension):
    """`{% generation %}`, with which a template marks the assistant's turns itself."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    def _mark(self, caller: Callable[[], str]) -> str:
        return _GENERATED + caller() + _GENERATED


@cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    del environment.filters["random"], environment.globals["lipsum"]
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": _TODAY.strftime}
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
