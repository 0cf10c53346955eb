"""A sweep's overrides: which are fixed, and the values that the others take."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from dragon_exp.config.compose import Sources, choices_of, key_of, quote, quote_interpolations
from dragon_exp.config.parse import alternatives, hint_of
from dragon_exp.errors import UsageError

# Runs a batch of points, each a list of overrides, and returns their losses.
Evaluate = Callable[[Sequence[Sequence[str]]], list[float]]
# These keys name the folder of a whole sweep or bundle, so they are never swept.
FOLDER_KEYS = ("run.root", "run.name", "run.dir")
_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float)\(.*\)")
_QUOTED = r"(?s)'.*'|\".*\""
_UNSPLIT = re.compile(
    r"""(?:^|(?<=,))(?:'[^']*'|"[^"]*")(?=,|$)|\[[^]]*\]|\{(?:[^{}]|\{[^}]*\})*\}"""
)


@dataclass(frozen=True)
class Axis:
    """A swept key."""

    key: str  # as given, with any `+`
    expression: str  # in Hydra's grammar
    values: tuple[str, ...] | None  # None for an interval, which only a search can sample


def last_of_each(overrides: Iterable[str]) -> list[str]:
    """The last override of each key."""
    return list({key_of(override): override for override in overrides}.values())


def split(overrides: Iterable[str], sources: Sources) -> tuple[list[str], list[Axis]]:
    """The overrides that have one value, and the axes of those that have several."""
    found = {override: _axis(override, sources) for override in last_of_each(overrides)}
    return [each for each, axis in found.items() if not axis], list(filter(None, found.values()))


def unquoted(value: str) -> str:
    """The text that an override's value stands for."""
    if re.fullmatch(_QUOTED, value):
        with suppress(HydraException):
            return str(OverridesParser.create().parse_override(f"key={value}").value())
    return value


def _axis(override: str, sources: Sources) -> Axis | None:
    key, _, value = override.partition("=")
    name = key_of(override)
    hint = hint_of(name)
    if name in FOLDER_KEYS or name.startswith(("hydra.", "hydra/")):
        return None
    if hint == list[str] and not value.startswith("["):
        return None
    if str in alternatives(hint) and not _FUNCTION.fullmatch(value):
        values = tuple(map(_literal, _split_at_commas(value)))
        return Axis(key, ",".join(values), values) if len(values) > 1 else None
    value = quote_interpolations(value)
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException as error:
        if _FUNCTION.fullmatch(value):
            raise UsageError(f"Cannot read {override}: {str(error).splitlines()[0]}") from None
        return None  # composing the config will report it, with a better message
    if not parsed.is_sweep_override():
        return None
    if parsed.is_interval_sweep():
        return Axis(key, value, None)
    if isinstance(pattern := parsed.value(), Glob):
        values = tuple(pattern.filter(choices_of(name, sources)))
        value = f"choice({','.join(values)})"
    else:
        values = tuple(parsed.sweep_string_iterator())
    if not values:
        raise UsageError(f"{override} has no values. Give at least one.")
    return Axis(key, value, values)


def _split_at_commas(text: str) -> Iterator[str]:
    """Cut at each comma that is not in quotes, in brackets, or in the name of an existing file."""
    kept = {at for match in _UNSPLIT.finditer(text) for at in range(*match.span())}
    start = 0
    for comma in (at for at, letter in enumerate(text) if letter == "," and at not in kept):
        ends = [at for at in range(comma + 1, len(text)) if text[at] in ",/"]
        if not any(_exists(text[start:end]) for end in [*ends, len(text)]):
            yield text[start:comma]
            start = comma + 1
    yield text[start:]


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError, ValueError):  # text that no file could be named
        return False


def _literal(text: str) -> str:
    return text if text == "null" or re.fullmatch(_QUOTED, text) else quote(text)
