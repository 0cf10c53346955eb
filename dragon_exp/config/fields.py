"""How the schema declares a key: its default, its meaning, its limits and its tag.

A *result* key decides what a run computes. An *execution* key changes speed, memory or
reporting, and never the result beyond rounding.
"""

import copy
import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, Unpack

MOST_FP32 = 1e38  # for a number that torch converts to a tensor's dtype


class Options(TypedDict, total=False):
    least: float
    above: float
    most: float
    below: float
    by_content: bool  # the value names data, which is compared by fingerprint instead


@dataclass(frozen=True)
class Key:
    tag: Literal["result", "execution"]
    doc: str
    options: Options


def result(default: Any, doc: str, **options: Unpack[Options]) -> Any:
    return _field(default, Key("result", doc, options))


def execution(default: Any, doc: str, **options: Unpack[Options]) -> Any:
    return _field(default, Key("execution", doc, options))


def _field(default: Any, key: Key) -> Any:
    return field(default_factory=lambda: copy.copy(default), metadata={"key": key})


def keys_of(node: Any) -> dict[str, Key]:
    """The declared keys of a schema class or instance."""
    return {f.name: f.metadata["key"] for f in dataclasses.fields(node) if "key" in f.metadata}
