"""Power laws of the loss against parameters and against compute, for each family of models."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dragon_exp.compare.comparison import Comparison, Entry
from dragon_exp.compare.selection import written
from dragon_exp.errors import UsageError

FEWEST_SIZES = 3  # two points fit any line, and leave nothing to measure its error by
Point = tuple[float, float]  # a size, and its loss


def fit_laws(comparison: Comparison) -> list[Entry]:
    """Two entries for each family. One that has too few sizes has a `problem`, and no law."""
    laws: list[Entry] = []
    for family, groups in _families(comparison).items():
        is_counted = all(group["non_embedding_parameters"] for group in groups)
        for axis in ("non_embedding_parameters" if is_counted else "parameters", "flops"):
            points = _lowest_losses(groups, axis)
            law = {"family": family, "against": axis, "points": points}
            if len(points) >= FEWEST_SIZES:
                laws.append(law | {"problem": None} | power_law(points))
            elif points:
                laws.append(law | {"problem": f"{len(points)} of the {FEWEST_SIZES} sizes needed"})
            else:
                laws.append(law | {"problem": "this model has no count of them"})
    if all(law["problem"] for law in laws):
        sizes = ", ".join(f"{law['family']} has {len(law['points'])}" for law in laws[::2])
        raise UsageError(
            f"--fit needs finished runs of at least {FEWEST_SIZES} sizes of one model, and "
            f"{sizes or 'no run has finished with a loss above 0'}. Train more sizes, as the "
            "sweep neuron_scaling does."
        )
    return laws


def _families(comparison: Comparison) -> dict[str, list[Entry]]:
    """Groups of one model, with the same choices, such as its mixer. Its numbers may differ."""
    runs = zip(comparison.runs, comparison.values, strict=True)
    values_of = {run["group"]: values for run, values in runs}
    groups = [
        (group, values_of[index])
        for index, group in enumerate(comparison.groups)
        if (group["final_loss"]["mean"] or 0) > 0
    ]
    for key in ("data.fingerprint", "task"):
        if len(found := {written(values[key]) for _, values in groups}) > 1:
            raise UsageError(
                f"--fit needs losses on the same data and task, and {key} differs. Choose some "
                f"runs, as with --where {key}={min(found)}."
            )
    kinds = defaultdict(list)
    for group, values in groups:
        kinds[values["model"]].append((group, _choices(values)))
    families = defaultdict(list)
    for kind, members in sorted(kinds.items()):
        keys = sorted({key for _, choices in members for key in choices})
        keys = [key for key in keys if len({choices.get(key) for _, choices in members}) > 1]
        for group, choices in members:
            named = [f"{key.removeprefix('model.')}={written(choices.get(key))}" for key in keys]
            families[" ".join([kind, *named])].append(group)
    return dict(sorted(families.items()))


def _choices(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if key.startswith("model.") and not key.startswith(("model.pretrained", "model.executor"))
        if isinstance(value, str | bool) or key == "model.shifted_heads"
    }


def _lowest_losses(groups: Sequence[Entry], axis: str) -> list[Point]:
    """The lowest loss at each size. For compute, only those that no cheaper run has reached."""
    points: list[Point] = []
    for size, loss in sorted((g[axis], g["final_loss"]["mean"]) for g in groups if g[axis]):
        if not points or (size > points[-1][0] and (axis != "flops" or loss < points[-1][1])):
            points.append((size, loss))
    return points


def power_law(points: Sequence[Point]) -> Entry:
    """loss = coefficient · size^exponent, by least squares on the logarithms."""
    x, y = np.log(np.array(points, dtype=float)).T
    centred, freedom = x - x.mean(), len(points) - 2
    exponent = centred @ y / (centred @ centred)
    residuals = y - y.mean() - exponent * centred
    error = math.sqrt(residuals @ residuals / freedom / (centred @ centred))
    margin = _student_95(freedom) * error
    return {
        "coefficient": math.exp(min(y.mean() - exponent * x.mean(), 700)),
        "exponent": float(exponent),
        "exponent_stderr": error,
        "exponent_interval": [float(exponent - margin), float(exponent + margin)],
        "worst_miss": float(np.abs(np.expm1(-residuals)).max()),
    }


def _student_95(freedom: int) -> float:
    """The t within which 95% lies. With t = √ν·tan θ, the density of θ is cos^(ν−1) θ."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
