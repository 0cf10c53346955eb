"""Short names for the jobs of a sweep."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_NAME_BYTES = 160


def job_name(point: Mapping[str, Any], axes: Mapping[str, Sequence[str]]) -> str:
    """A name such as `lr=0.001,seed=0`. `axes` has all the values of each key, if known."""
    endings = [key.rpartition(".")[2] for key in point]
    parts = []
    for (key, value), ending in zip(point.items(), endings, strict=True):
        is_unambiguous = endings.count(ending) == 1 and ending not in ("name", "_target_")
        parts.append(
            f"{ending if is_unambiguous else key}={_shortened(str(value), axes.get(key, ()))}"
        )
    name = re.sub(r"[^\w.,=+-]+", "_", ",".join(parts)) or "job"
    return name.encode()[:_NAME_BYTES].decode(errors="ignore")


def _shortened(text: str, others: Sequence[str]) -> str:
    if re.fullmatch(r"-?\d+\.\d{8,}(e-?\d+)?", text):  # a long float that a search has drawn
        return f"{float(text):.4g}"
    parts = text.strip("/[]").split("/")
    paths = [other.strip("/[]").split("/") for other in others]
    shared = 0  # folders that every value of the key starts with
    while shared < len(parts) - 1 and all(
        path[: shared + 1] == parts[: shared + 1] for path in paths
    ):
        shared += 1
    return "/".join(parts[shared:])
