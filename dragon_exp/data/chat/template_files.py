"""Find a chat template: beside a tokenizer, or where `data.chat_template` says."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dragon_exp.config.paths import user_path
from dragon_exp.data.chat.template import PLAIN, ChatTemplate
from dragon_exp.data.config import is_jinja
from dragon_exp.errors import UsageError

SETTINGS, JINJA = "tokenizer_config.json", "chat_template.jinja"  # as transformers saves them
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")
_LISTED_TOKENS = ("additional_special_tokens", "extra_special_tokens")
_MARKER = re.compile(r"<\|[\w-]+\|>")


class FoundTemplate(NamedTuple):
    text: str  # starts by setting the variables that it uses, such as eos_token
    special_tokens: list[str]  # those that the template writes


def own_template(tokenizer: str) -> str | None:
    """The template that comes with a tokenizer, if any."""
    with suppress(UsageError):  # damaged settings must not stop a run that has no conversations
        if (settings := _settings_of(tokenizer)).get("chat_template"):
            return _with_named_tokens(settings)
    return None


def has_changed(name: str, stored: str) -> bool:
    """Whether data.chat_template names a local file or folder whose template is not `stored`."""
    if name == "plain" or is_jinja(name) or not (path := user_path(name)).exists():
        return False
    if _is_template_file(path):
        return not stored.endswith(_read(path))
    return own_template(name) != stored


def _is_template_file(path: Path) -> bool:
    return path.is_file() and path.suffix != ".json"


def named_template(name: str, tokenizer: str) -> FoundTemplate:
    """`name` is `plain`, a template, a file that holds one, or a tokenizer that has one."""
    if name == "plain":
        return FoundTemplate(PLAIN, [])
    path = None if is_jinja(name) else user_path(name, "data.chat_template")
    if path is None or _is_template_file(path):
        return _bare(name if path is None else _read(path), tokenizer)
    settings = _settings_of(name)
    if not settings.get("chat_template"):
        raise UsageError(
            f"Cannot find a template at data.chat_template={name}. Give a Jinja file, a "
            f"{SETTINGS} or its folder, a chat model's name on huggingface.co, or plain."
        )
    ChatTemplate(text := _with_named_tokens(settings))  # refuses one that is not Jinja
    added = (settings.get("added_tokens_decoder") or {}).values()
    listed = (each for key in _LISTED_TOKENS for each in settings.get(key) or ())
    declared = map(_content, [*added, *listed, *map(settings.get, _NAMED_TOKENS)])
    tokens = [*declared, *([] if added else _MARKER.findall(text))]
    return FoundTemplate(
        text, [*dict.fromkeys(token for token in tokens if token and token in text)]
    )


def _bare(template: str, tokenizer: str) -> FoundTemplate:
    """A template without settings of its own takes the named tokens of the tokenizer's."""
    if not is_jinja(template):
        raise UsageError("The file of data.chat_template holds no Jinja. Name another, or plain.")
    uses_names = ChatTemplate(template).variables & {*_NAMED_TOKENS}
    settings = _settings_of(tokenizer) if uses_names else {}
    text = _with_named_tokens(settings | {"chat_template": template})
    if unknown := sorted(uses_names - settings.keys()):
        raise UsageError(
            f"data.chat_template uses {unknown[0]}, and the tokenizer names none. Start the "
            f'template with {{% set {unknown[0]} = "TOKEN" %}}.'
        )
    return FoundTemplate(text, [*dict.fromkeys(_MARKER.findall(text))])


def _with_named_tokens(settings: dict[str, Any]) -> str:
    template = settings["chat_template"]
    if isinstance(template, list):  # several, by name
        named = {x.get("name"): x.get("template") for x in template if isinstance(x, dict)}
        template = named.get("default")
    if not isinstance(template, str):
        raise UsageError(f"That {SETTINGS} has no default template. Name a Jinja file instead.")
    tokens = {name: _content(settings.get(name)) for name in _NAMED_TOKENS if name in template}
    lines = [
        f"{{% set {name} = {json.dumps(token, ensure_ascii=False)} %}}\n"
        for name, token in tokens.items()
        if token
    ]
    return "".join([*lines, template])


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _settings_of(name: str) -> dict[str, Any]:
    """A tokenizer's settings, with its Jinja file as their `chat_template`."""
    path = user_path(name)
    is_path = name.startswith(("/", ".", "~")) or path.suffix in (".jinja", ".j2", ".json", ".txt")
    if name in ("bytes", "bpe") or (is_path and not path.exists()):
        return {}
    if path.is_file() and not path.name.startswith(("tokenizer.", "spiece.")):
        # Any other file's neighbours may belong to another tokenizer.
        return _parsed(path) if path.name.endswith(("config.json", "template.json")) else {}
    folder = path if path.is_dir() else path.parent
    settings, jinja = (
        folder / file if path.exists() else _download(name, file) for file in (SETTINGS, JINJA)
    )
    found = _parsed(settings) if settings and settings.is_file() else {}
    return found | ({"chat_template": _read(jinja)} if jinja and jinja.is_file() else {})


def _download(repository: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(EntryNotFoundError, OSError, ValueError):  # most have only one of the two
        return Path(hf_hub_download(repository, file))
    return None


def _parsed(file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(settings := json.loads(_read(file)), dict):
            return settings
    raise UsageError(f"{file} is not a JSON object. Correct or remove it.")


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise UsageError(f"Cannot read {file}: {reason}.") from None
