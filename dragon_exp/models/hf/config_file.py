"""A pretrained model's config.json. Reading it needs neither torch nor transformers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError

CONFIG_FILE = "config.json"
SOURCE = "_name_or_path"  # as in transformers, the key that says where a config came from
MOST_BYTES = 2**20


def read_config(pretrained: str) -> dict[str, Any]:
    """The contents of the file, from a folder or from huggingface.co."""
    path = user_path(pretrained, "model.pretrained")
    if path.is_file():
        raise cannot_load(pretrained, "it is a file")
    is_path = path.exists() or pretrained.startswith(("/", ".", "~"))
    if is_path and not (path / CONFIG_FILE).is_file():
        problem = f"it has no {CONFIG_FILE}" if path.exists() else "there is no such folder"
        raise cannot_load(pretrained, problem)
    try:
        with (path / CONFIG_FILE if is_path else _download(pretrained)).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except Exception as error:  # the hub's client raises many kinds
        raise cannot_load(pretrained, error) from None
    if len(content) > MOST_BYTES:
        raise cannot_load(pretrained, f"its {CONFIG_FILE} has over {MOST_BYTES:,} bytes")
    return parse_config(content, f"The {CONFIG_FILE} of {pretrained}") | {SOURCE: pretrained}


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, CONFIG_FILE))


def parse_config(content: str | bytes, what: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(found := json.loads(content, object_hook=_special_float), dict):
            return found
    raise UsageError(f"{what} is not a JSON object. Correct or restore it.")


def _special_float(node: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(node["__float__"]) if node.keys() == {"__float__"} else node


def cannot_load(pretrained: str, cause: object) -> UsageError:
    return UsageError(
        f"Cannot load model.pretrained={pretrained}: {in_one_line(cause)}. Give a causal language "
        "model's name on huggingface.co, or a folder that save_pretrained wrote."
    )


def in_one_line(cause: object) -> str:
    return f"{' '.join(str(cause).split()) or type(cause).__name__:.300}".rstrip(".")
