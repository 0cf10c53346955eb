"""Read a file of multiple-choice questions. Imports no torch."""

from typing import Any, NamedTuple

from dragon_exp.config.paths import user_path
from dragon_exp.data.config import check_encoding
from dragon_exp.data.reading.formats.json_records import json_lines
from dragon_exp.data.reading.report import advising_no_keys
from dragon_exp.errors import UsageError, require_unicode

_EXAMPLE = '{"prompt": "2+2=", "choices": ["3", "4"], "answer": 1}'


class Question(NamedTuple):
    prompt: str
    choices: list[str]
    answer: int


def read_questions(name: str, key: str, encoding: str | None = None) -> list[Question]:
    """`key` is the flag or the key that names the file."""
    path = user_path(name, key)
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise UsageError(f"{key}: {name} {problem}. Name a file with lines such as {_EXAMPLE}.")
    check_encoding(encoding := encoding or "utf-8-sig")
    with advising_no_keys("Save the file as UTF-8, or give eval its --encoding."):
        questions = [_question(record, where) for where, record in json_lines(path, encoding)]
    if not questions:
        raise UsageError(f"{name} has no question. Give it lines such as {_EXAMPLE}.")
    return questions


def _question(record: dict[str, Any], where: str) -> Question:
    if missing := [field for field in Question._fields if field not in record]:
        raise UsageError(f"{where} has no {missing[0]}. A question is {_EXAMPLE}.")
    prompt, choices, answer = (record[field] for field in Question._fields)
    if not isinstance(prompt, str):
        raise UsageError(f"{where}: the prompt must be text, not {prompt!r:.40}.")
    is_list = isinstance(choices, list) and len(choices) > 1
    if not is_list or not all(_is_text_or_number(each) and str(each) for each in choices):
        raise UsageError(
            f"{where}: choices must be a list of two or more texts, none of them empty."
        )
    # Text such as "1" is refused: it could be an index, a label from 1 on, or the choice itself.
    if not _is_text_or_number(answer) or answer not in range(len(choices)):
        raise UsageError(
            f"{where}: the answer must be the right choice's index, from 0 to {len(choices) - 1} "
            f"and without quotes, not {answer!r:.40}."
        )
    question = Question(prompt, [str(each) for each in choices], int(answer))
    for text in (prompt, *question.choices):
        require_unicode(text, f"{where}: the text")
    return question


def _is_text_or_number(value: Any) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)
