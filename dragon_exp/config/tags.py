"""List a config's keys by their tag, and compare two configs."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import keys_of
from dragon_exp.config.parse import entry_type, hints, to_dict
from dragon_exp.config.schema import Config, Node

GROUP_ORDER = "the order of groups"  # listed with the result keys, since the last match wins


def result_keys(config: Config) -> dict[str, Any]:
    """Every dotted key that decides the result, except those that the data's fingerprint covers."""
    found = dict(_walk(config, ""))
    if len(config.groups) > 1:
        found[GROUP_ORDER] = list(config.groups)
    if any(callback.ends_runs for callback in config.callbacks.values()):
        found["trainer.val_every"] = config.trainer.val_every  # it decides where the run ends
    return found


def all_keys(config: Config) -> dict[str, Any]:
    """Every dotted key, whatever its tag."""
    return flattened(to_dict(config))


def flattened(node: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in node.items():
        key = f"{prefix}{name}"
        found |= flattened(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return found


def data_keys(config: Config) -> dict[str, Any]:
    """The keys that name the data, which `result_keys` leaves to its fingerprint."""
    return {
        f"{prefix}.{name}": getattr(node, name)
        for prefix, node in data_nodes(config).items()
        for name, key in keys_of(node).items()
        if key.options.get("by_content")
    }


def data_nodes(config: Config) -> dict[str, Any]:
    """`data` and each of its sources, by dotted key."""
    sources = getattr(config.data, "sources", {})
    return {"data": config.data} | {f"data.sources.{name}": x for name, x in sources.items()}


def differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    """'key: old -> new' for each key that differs. A missing key counts as null."""
    return {
        key: f"{key}: {_written(before.get(key))} -> {_written(after.get(key))}"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def _written(value: Any) -> str:
    """The value's repr, with null for each None that is not inside quotes."""
    quoted = r"""(['"])(?:\\.|.)*?\1"""
    return re.sub(f"{quoted}|None", lambda found: found[0] if found[1] else "null", repr(value))


def conflicts(stored: Config, config: Config) -> dict[str, str]:
    """The `differences` that keep `config` from continuing a run. trainer.max_steps may rise."""
    changed = differences(result_keys(stored), result_keys(config))
    if config.trainer.max_steps > stored.trainer.max_steps:
        del changed["trainer.max_steps"]
    return changed


def _walk(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    # Which layout, logger or callback was chosen is a matter of execution; their keys have tags.
    is_execution = prefix.startswith(("parallel.", "logger.", "callbacks."))
    if not is_execution or getattr(node, "changes_result", False):
        if isinstance(node, Custom):
            yield f"{prefix}_target_", node._target_
            yield from ((prefix + name, value) for name, value in node.arguments.items())
        elif isinstance(node, Node):
            yield f"{prefix}name", node.name
    keys = keys_of(node)
    for field in dataclasses.fields(node):
        value, key = getattr(node, field.name), keys.get(field.name)
        if dataclasses.is_dataclass(value):
            yield from _walk(value, f"{prefix}{field.name}.")
        elif dataclasses.is_dataclass(entry_type(hints(type(node))[field.name])):
            for name, entry in value.items():
                yield from _walk(entry, f"{prefix}{field.name}.{name}.")
        elif key and entry_type(hints(type(node))[field.name]) is Any:
            # A library's keys. For those, null is not the same as leaving a key out.
            for name, entry in flattened(value, f"{prefix}{field.name}.").items():
                yield name, "null" if entry is None else entry
        elif key and key.tag == "result" and not key.options.get("by_content"):
            yield prefix + field.name, to_dict(value)
