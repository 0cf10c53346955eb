"""Convert plain mappings to the typed schema, and back.

OmegaConf's structured configs reject `Literal`, let any word through an `auto`-or-number key and
accept `nan`, so values are typed here instead.
"""

import dataclasses
import operator
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal

from dragon_exp.config.choices import choice_classes
from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import Key, keys_of
from dragon_exp.config.schema import Config, GroupConfig, Node
from dragon_exp.errors import UsageError, suggest

_LIMITS = {
    "least": ("at least", operator.ge),
    "above": ("above", operator.gt),
    "most": ("at most", operator.le),
    "below": ("below", operator.lt),
}
_KINDS: dict[type, str] = {
    Custom: "a mapping with _target_",
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "text",
}
_LIGHTNING_WORDS = {
    "gpu": "cuda",
    "bf16-mixed": "bf16",
    **dict.fromkeys(("16", "16-mixed"), "fp16"),
    **dict.fromkeys(("32", "32-true"), "fp32"),
}

hints: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)


def parse(raw: Mapping[str, Any]) -> Config:
    """The typed config. Missing keys take their defaults."""
    return _build(Config, raw, "")


def parse_choice(group: str, raw: Any, path: str, default: str | None = None) -> Any:
    """The choice of `group` that a mapping, or a bare name, selects."""
    raw = {"name": raw} if isinstance(raw, str) else _mapping(raw, path)
    choices = choice_classes()[group]
    if "_target_" in raw and "custom" in choices:
        if not raw["_target_"] or not isinstance(raw["_target_"], str):
            raise UsageError(f"Name your class, as in {path}._target_=my_package.MyClass.")
        if raw.get("name") in choices.keys() - {"custom"}:
            if group == "model" and (subclass := choices[raw["name"]].for_subclass()):
                return _build(subclass, raw, path)
            raise UsageError(
                f"{path}._target_ is set on the built-in {raw['name']}. Start from {group}=custom."
            )
        return _build(choices["custom"], raw, path)
    name = str(raw.get("name", default or next(iter(choices))))
    known = [choice for choice in choices if choice != "custom"]
    if name not in known:
        raise UsageError(
            f"{path} has no kind {name}.{suggest(name, known)} The kinds: {', '.join(known)}"
            + ("; or give a _target_." if "custom" in choices else ".")
        )
    return _build(choices[name], raw, path)


def to_dict(node: Any) -> Any:
    """The inverse of `parse`, for any part of a config."""
    if dataclasses.is_dataclass(node):
        raw = {f.name: to_dict(getattr(node, f.name)) for f in dataclasses.fields(node)}
        arguments = raw.pop("arguments") if isinstance(node, Custom) else {}
        return raw | arguments
    if isinstance(node, Mapping):
        return {key: to_dict(value) for key, value in node.items()}
    return [to_dict(item) for item in node] if isinstance(node, list | tuple) else node


@cache
def known_keys() -> dict[str, Any]:
    """The type of each dotted key of any choice. `*` stands for a name that the user gives."""
    owners: list[tuple[str, Any]] = [("", Config), ("groups.*.", GroupConfig)]
    owners += [
        (f"{name}.", hint) for name, hint in hints(Config).items() if name not in choice_classes()
    ]
    for group, choices in choice_classes().items():
        prefix = "callbacks.*." if group == "callbacks" else f"{group}."
        for cls in choices.values():
            nested = {name: hints(cls)[name] for name in keys_of(cls)}  # such as model.quant
            nested |= {f"{k}.*": entry for k, hint in nested.items() if (entry := entry_type(hint))}
            owners += [(prefix, cls), *((f"{prefix}{k}.", hint) for k, hint in nested.items())]
    return {
        prefix + name: hints(cls)[name]
        for prefix, cls in owners
        if dataclasses.is_dataclass(cls)
        for name in keys_of(cls)
    }


def hint_of(key: str) -> Any:
    """The type of a schema key, or None."""
    return known_keys().get(re.sub(r"^(groups|callbacks|data\.sources)\.[^.]+\.", r"\1.*.", key))


def entry_type(hint: Any) -> Any:
    """The type of the values, if `hint` is that of a mapping."""
    return typing.get_args(hint)[1] if typing.get_origin(hint) is dict else None


def unknown_key(key: str, others: typing.Iterable[str] = ()) -> UsageError:
    """The error for a key that no choice has."""
    near = suggest(key, [*others, *hints(Config), *(k for k in known_keys() if "*" not in k)])
    for ending in (key, key.rpartition(".")[2]):  # the right name, in no section or a wrong one
        for known in known_keys():
            if not near and known != key and known.endswith(f".{ending}"):
                near = f" Did you mean {known.replace('*', 'NAME')}?"
    return UsageError(f"There is no key {key}.{near} See --help.")


def _mapping(raw: Any, path: str, keys: typing.Iterable[str] = ()) -> Mapping[str, Any]:
    if not isinstance(raw, Mapping):
        key = next(iter(keys), "KEY")
        raise UsageError(f"{path} must be a mapping of keys, such as {path}.{key}, not {raw!r}.")
    return raw


def _build(cls: Any, raw: Any, path: str) -> Any:
    node, keys = cls(), keys_of(cls)
    for name, value in _mapping(raw, path, ["path"] if "path" in keys else keys).items():
        key = f"{path}.{name}".lstrip(".")
        if name == "schedule" and value is not None:
            node.schedule = parse_choice("schedule", value, key)
        elif name in keys and dataclasses.is_dataclass(hints(cls)[name]):
            setattr(node, name, _build(hints(cls)[name], value, key))
        elif name in keys and entry_type(hints(cls)[name]):
            setattr(node, name, _entries(value, hints(cls)[name], keys[name], key))
        elif (
            name in keys and isinstance(value, Mapping) and Custom in alternatives(hints(cls)[name])
        ):
            if not value.get("_target_") or not isinstance(value["_target_"], str):
                raise UsageError(f"Name your code, as in {key}._target_=my_module.my_name.")
            setattr(node, name, _build(Custom, value, key))
        elif name in keys:
            setattr(node, name, _value(value, hints(cls)[name], keys[name], key))
        elif cls is Config and name in hints(Config):
            setattr(node, name, _section(name, value))
        elif isinstance(node, Node) and name in vars(node).keys() & {"name", "_target_"}:
            setattr(node, name, str(value))
        elif isinstance(node, Custom):
            node.arguments[name] = value
        else:
            raise _misplaced_key(node, name, path, key)
    return node


def _entries(raw: Any, hint: Any, key: Key, path: str) -> dict[Any, Any]:
    """A mapping by names or by steps. A null entry is left out, so that an override removes one."""
    entries, (by, kind) = dict[Any, Any](), typing.get_args(hint)
    for name, value in _mapping(
        {} if raw is None else raw, path, ["STEP" if by is int else "NAME"]
    ).items():
        if by is int and not re.fullmatch("[0-9]{1,18}", str(name)):
            raise UsageError(f"{path} is a mapping by step, and {name!r:.40} is not a step.")
        if kind is Any:  # a library's own keys, for which null is a value
            entries[by(name)] = to_dict(value)
        elif value is None:
            entries.pop(by(name), None)
        elif dataclasses.is_dataclass(kind):
            entries[by(name)] = _build(kind, value, f"{path}.{name}")
        else:
            entries[by(name)] = _value(value, kind, key, f"{path}.{name}")
    return entries


def _section(name: str, raw: Any) -> Any:
    if name in ("groups", "callbacks"):
        entries = {str(k): v for k, v in _mapping(raw or {}, name).items() if v is not None}
        if name == "groups":
            return {k: _build(GroupConfig, v, f"groups.{k}") for k, v in entries.items()}
        return {k: parse_choice(name, v, f"callbacks.{k}", k) for k, v in entries.items()}
    if name in choice_classes():
        return parse_choice(name, raw, name)
    return _build(hints(Config)[name], raw, name)


def _misplaced_key(node: Any, name: str, path: str, key: str) -> UsageError:
    owners = [kind for kind, cls in choice_classes().get(path, {}).items() if name in keys_of(cls)]
    if owners:
        return UsageError(
            f"{key} does not apply to the {path} {node.name}, only to {', '.join(owners)}. "
            "Remove it, or choose one of those."
        )
    if path.startswith("data.sources.") and hint_of(f"data.{name}"):
        return UsageError(f"{key} cannot differ between sources. Set data.{name}.")
    return unknown_key(key, [f"{path}.{sibling}" for sibling in keys_of(node)])


def _value(raw: Any, hint: Any, key: Key, path: str) -> Any:
    try:
        value = _convert(raw, hint)
    except TypeError:
        near = suggest(_LIGHTNING_WORDS.get(str(raw), str(raw)), literals(hint))
        raise UsageError(f"{path} must be {_describe_type(hint)}, not {raw!r}.{near}") from None
    for number in value if isinstance(value, list | tuple) else [value]:
        for option, (words, holds) in _LIMITS.items():
            limit: Any = key.options.get(option)
            if isinstance(number, int | float) and limit is not None and not holds(number, limit):
                raise UsageError(f"{path} must be {words} {limit}, not {number}.")
    return value


def alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def literals(hint: Any) -> list[str]:
    kinds = [kind for kind in alternatives(hint) if typing.get_origin(kind) is Literal]
    return [word for kind in kinds for word in typing.get_args(kind)]


def _convert(raw: Any, hint: Any) -> Any:
    """`raw` as the first of `hint`'s alternatives that it fits, or a TypeError."""
    is_number = isinstance(raw, int | float) and not isinstance(raw, bool)
    is_number = is_number and abs(raw) <= sys.float_info.max
    if raw in literals(hint):
        return raw
    if raw is False and "off" in literals(hint):  # as YAML reads a bare `off`
        return "off"
    for kind in alternatives(hint):
        origin, parts = typing.get_origin(kind), typing.get_args(kind)
        if kind is float and is_number:
            return float(raw)
        if kind is int and is_number and raw == int(raw):
            return int(raw)
        if kind is str and (is_number or isinstance(raw, str | os.PathLike)):
            return str(raw)
        if kind in (bool, types.NoneType) and isinstance(raw, kind):
            return raw
        if origin is list and isinstance(raw, list | tuple):
            return [_convert(item, parts[0]) for item in raw]
        if origin is tuple and isinstance(raw, list | tuple) and len(raw) == len(parts):
            return tuple(map(_convert, raw, parts))
    raise TypeError


def _describe_type(hint: Any) -> str:
    """A type in words."""
    words = literals(hint)
    for kind in alternatives(hint):
        origin, parts = typing.get_origin(kind), typing.get_args(kind)
        if origin in (list, tuple):
            size = f"{len(parts)} values" if origin is tuple else "values"
            words.append(f"a list of {size}, each {_KINDS[parts[0]]}")
        elif origin is not Literal:
            words.append("null" if kind is types.NoneType else _KINDS.get(kind, "a mapping"))
    return " or ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)
