"""The keys of `data.sources.NAME`."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from dragon_exp.config.fields import keys_of, result
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError

LEAST_SHARE = 1e-5  # finding a row takes time and memory in proportion to its inverse
# The keys of `data` that are the same for all sources. A source may set any other.
SHARED = (
    *("batch_size", "micro_batch_size", "seq_len", "tokenizer", "vocab_size", "cache_dir"),
    *("workers", "reader_version", "chat_template", "isolate_documents", "sources"),
)


@dataclass
class Source:
    weight: float = result(1.0, "Its share of the rows is this over the sum of weights.", least=0)
    weight_from: dict[int, float] = result({}, "Later weights, as `{STEP: WEIGHT}`.", least=0)

    @property
    def is_trained(self) -> bool:
        """A source that never has a weight is only validated on."""
        return any([self.weight, *self.weight_from.values()])

    def weight_at(self, step: int) -> float:
        weights = {0: self.weight} | self.weight_from
        return weights[max(start for start in weights if start <= step)]

    def drop_history(self, step: int) -> None:
        """Start with the weight that holds at `step`."""
        later = {start: weight for start, weight in self.weight_from.items() if start > step}
        self.weight, self.weight_from = self.weight_at(step), later

    def add_history(self, step: int, parent: "Source") -> None:
        """Have the parent's weights before `step`, so that the source continues where it was."""
        self.drop_history(step)
        if not step:
            return
        earlier = {start: weight for start, weight in parent.weight_from.items() if start < step}
        # An entry restarts the interleaving, so add one only if it is needed.
        if step in parent.weight_from or self.weight != parent.weight_at(step):
            earlier[step] = self.weight
        self.weight, self.weight_from = parent.weight, earlier | self.weight_from

    def reading_keys(self) -> dict[str, Any]:
        """The keys of `data` that this source sets for itself."""
        own = keys_of(self).keys() - keys_of(Source).keys()
        return {
            name: value for name, value in vars(self).items() if name in own and value is not None
        }


def with_reading_keys(text_config: type) -> type[Source]:
    """A `Source` that also has the reading keys of `text_config`. Each is null until it is set."""
    types = {field.name: cast(Any, field.type) for field in dataclasses.fields(text_config)}
    fields = [
        (name, types[name] | None, result(None, key.doc, **key.options))
        for name, key in keys_of(text_config).items()
        if name not in SHARED
    ]
    return dataclasses.make_dataclass("ReadingSource", fields, bases=(Source,))


def weights_by_step(sources: Mapping[str, Source]) -> dict[int, list[float]]:
    """The weights from step 0 on and from each change, with the sources in order of name."""
    steps = sorted({0, *(step for source in sources.values() for step in source.weight_from)})
    return {step: [sources[name].weight_at(step) for name in sorted(sources)] for step in steps}


def check_mixture(sources: Mapping[str, Source], config: Config) -> None:
    stretch = config.task.stretches.train if config.task.stretches else 1
    if stretch is None:
        raise UsageError("With data.sources, a row has no share of one corpus. Set task.stretch.")
    for name, source in sources.items():
        key = f"data.sources.{name}"
        if not re.fullmatch(r"[\w-]+", name):
            raise UsageError(f"{key} names metrics, so use only letters, digits, _ and - in it.")
        if not source.reading_keys().keys() & {"path", "url", "dataset"}:
            raise UsageError(f"{key} has no text. Set {key}.path, or its dataset or url.")
        for step in source.weight_from:
            if step == 0:
                raise UsageError(f"The weight at step 0 is {key}.weight. Set that instead.")
            if step % stretch:
                raise UsageError(
                    f"{key}.weight_from changes at step {step}, while rows are part way through "
                    f"their stretches. Use a multiple of task.stretch ({stretch})."
                )
    for step, weights in weights_by_step(sources).items():
        if not any(weights):
            raise UsageError(f"Every source has weight 0 from step {step}. Give one a weight.")
        for name, weight in zip(sorted(sources), weights, strict=True):
            if weight and weight < LEAST_SHARE * sum(weights):
                raise UsageError(
                    f"From step {step}, data.sources.{name} has under {LEAST_SHARE:.3%} of the "
                    "weight, which is the least. Raise its weight, or set it to 0."
                )


@contextmanager
def about_source(name: str, source: Source) -> Iterator[None]:
    """Make an error about `data.KEY` name this source's key."""
    try:
        yield
    except UsageError as error:
        keys, prefix = "|".join(keys_of(source)), f"data.sources.{name}"
        message, found = re.subn(rf"(?<![^\s(])data(?=\.({keys})\b)", prefix, str(error))
        raise UsageError(message if found else f"{prefix}: {message}") from None
