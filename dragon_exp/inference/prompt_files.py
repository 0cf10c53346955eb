"""Read the file of `generate --prompts`."""

from pathlib import Path
from typing import Any

from dragon_exp.config.paths import user_path
from dragon_exp.data.chat.conversations import conversation_fields, conversation_of, is_messages
from dragon_exp.data.chat.template import Message
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.formats.csv_records import csv_records, has_fields
from dragon_exp.data.reading.formats.files import format_of, reading_alone, text_blocks
from dragon_exp.data.reading.formats.json_records import json_records
from dragon_exp.data.reading.report import Report, advising_no_keys
from dragon_exp.errors import UsageError

MOST_BYTES = 2**28
_ENCODING = "utf-8-sig"


def read_prompts(name: str) -> list[str | list[Message]]:
    """A prompt from each line that is not blank, or from each record of JSON or CSV."""
    file = user_path(name, "--prompts")
    if not file.exists() or file.is_dir():
        raise UsageError(f"--prompts {name} is not a file. Name one with a prompt on each line.")
    if file.stat().st_size > MOST_BYTES:
        raise UsageError(f"--prompts {name} has over {MOST_BYTES:,} bytes. Split it.")
    with advising_no_keys("Save the file as UTF-8."), reading_alone(_ENCODING) as report:
        prompts = _read(file, report)
    if not prompts:
        raise UsageError(f"--prompts {name} holds no prompt. Write one on each line.")
    return prompts


def _read(file: Path, report: Report) -> list[str | list[Message]]:
    match format_of(file):
        case "json":
            return [_prompt_of(*each) for each in json_records(file, _ENCODING, report, "prompt")]
        case "csv":
            if not has_fields(file, keys := TextConfig(text_field="prompt")):
                raise UsageError(f"{file} has no column named prompt. Name it in the first row.")
            rows = csv_records(file, keys, report)
            return [_prompt_of(where, row) for where, row in rows if row.get("prompt") is not None]
        case "text":
            lines = "".join(text_blocks(file, _ENCODING, report)).split("\n")
            return [line for line in lines if line.strip()]
    raise UsageError(f"Cannot read prompts from {file}. Give text, JSON or CSV.")


def _prompt_of(where: str, record: dict[str, Any]) -> str | list[Message]:
    prompt = record.get("prompt")
    if isinstance(prompt, str | int | float) and not isinstance(prompt, bool):
        return str(prompt)
    fields = ["prompt"] if is_messages(prompt) else conversation_fields(record, TextConfig())[:1]
    messages = conversation_of(record, fields, where, lambda text: text).messages
    while messages and messages[-1]["role"] == "assistant":  # as in a file that was trained on
        messages.pop()
    if not fields or not messages:
        raise UsageError(f"{where} has nothing to answer. Give it a 'prompt' or 'messages'.")
    return messages
