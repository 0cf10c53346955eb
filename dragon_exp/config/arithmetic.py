"""Arithmetic in interpolations, as in `optimizer.lr=${div:0.256,${model.n_embd}}`."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from omegaconf import OmegaConf

# Each resolver's function, and how many numbers it takes. None is two or more.
RESOLVERS: dict[str, tuple[Callable[..., Any], int | None]] = {
    "add": (lambda *terms: sum(terms), None),
    "sub": (operator.sub, 2),
    "mul": (lambda *factors: math.prod(factors), None),
    "div": (operator.truediv, 2),
    "pow": (math.pow, 2),
    "sqrt": (math.sqrt, 1),
    "min": (min, None),
    "max": (max, None),
    "round": (round, 1),
    "floor": (math.floor, 1),
    "ceil": (math.ceil, 1),
}


def register_resolvers() -> None:
    """A resolver that the caller has registered under one of these names stays."""
    for name in RESOLVERS:
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_new_resolver(name, partial(_compute, name))


def _compute(name: str, *values: Any) -> int | float:
    """Decimals are exact, so 0.07 times 100 is 7. A whole result is an int."""
    function, count = RESOLVERS[name]
    written = f"${{{name}:{','.join(map(str, values))}}}"
    is_numeric = all(type(value) in (int, float) for value in values)
    if not is_numeric or len(values) < (count or 2) or len(values) > (count or len(values)):
        wanted = {1: "one number", 2: "two numbers", None: "two or more numbers"}[count]
        raise ValueError(f"{written} must have {wanted}")
    try:
        result = function(*(Fraction(str(value)) for value in values))
        return int(result) if result == int(result) and abs(result) < 2**63 else float(result)
    except (ArithmeticError, ValueError):
        raise ValueError(f"{written} has no finite value") from None


def split_outside_interpolations(text: str) -> list[str]:
    """Cut at each comma that is not between braces."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter == "{") - (letter == "}")
        if letter == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += letter
    return parts
