"""The plan's table of a mixture's sources. It reads them only if that is quick."""

from pathlib import Path
from typing import Any, cast

from dragon_exp.config.schema import Config
from dragon_exp.data.build import build_dataset
from dragon_exp.data.config import TextConfig
from dragon_exp.data.mixture.dataset import Mixture
from dragon_exp.data.mixture.usage import Sizes, describe_usage, noted_sizes
from dragon_exp.errors import UsageError
from dragon_exp.launch.starting_weights import find_source

MOST_BYTES = 2**26  # a plan tokenizes the sources only up to this size


def plan_sources(config: Config) -> tuple[dict[str, Any] | None, list[str]]:
    """Each source's tokens and epochs, or None without a mixture; and notes."""
    if not getattr(config.data, "sources", None):
        return None, []
    data = cast(TextConfig, config.data)

    def measure(files: list[Path]) -> Sizes:
        has_only_files = all(text.path for text in data.texts().values())
        if not has_only_files or sum(file.stat().st_size for file in files) > MOST_BYTES:
            raise UsageError("Run prepare with the same overrides first.")
        return cast(Mixture, build_dataset(config, find_source(config))).sizes

    try:
        sizes, notes = noted_sizes(data, measure), []
    except UsageError as error:  # the data may be on another machine
        sizes, notes = None, [f"The sources' sizes and epochs are not known. {error}"]
    usage = describe_usage(config, sizes)
    return usage["sources"], [*notes, *usage["warnings"]]
