"""How much of each source a run trains on: its tokens, and how many epochs that is."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from dragon_exp.config.schema import Config
from dragon_exp.data.config import TextConfig
from dragon_exp.data.mixture.interleave import Interleaving
from dragon_exp.data.reading.sources import cache_folder, disk_cached
from dragon_exp.data.reading.splits import corpus_files
from dragon_exp.data.source_keys import about_source, weights_by_step

MANY_EPOCHS = 4

Sizes = dict[str, dict[str, int]]  # each source's `train_tokens` and `val_tokens`


def interleaving(config: Config) -> Interleaving:
    """Each row's source. Under task=lm_stream, a row keeps its source for a whole stretch."""
    data, stretch = cast(TextConfig, config.data), _stretch(config)
    changes = weights_by_step(data.sources).items()
    return Interleaving({step // stretch * data.batch_size: weights for step, weights in changes})


def _stretch(config: Config) -> int:
    stretches = config.task.stretches
    return stretches.train if stretches and stretches.train else 1


def describe_usage(config: Config, sizes: Sizes | None) -> dict[str, Any]:
    """`sources` and `warnings`, for spec.json, `plan` and `prepare`. Epochs need the `sizes`."""
    data, steps, stretch = cast(TextConfig, config.data), config.trainer.max_steps, _stretch(config)
    order, (whole, rest) = interleaving(config), divmod(steps, stretch)
    finished, begun = (order.counts(turns * data.batch_size) for turns in (whole, whole + 1))
    sources, warnings = {}, []
    for index, name in enumerate(sorted(data.sources)):
        drawn = data.seq_len * (finished[index] * (stretch - rest) + begun[index] * rest)
        size: dict[str, Any] = sizes[name] if sizes else {"train_tokens": None, "val_tokens": None}
        epochs = drawn / size["train_tokens"] if sizes else None
        share = drawn / (steps * data.batch_size * data.seq_len)
        sources[name] = size | {"drawn_tokens": drawn, "share": share, "epochs": epochs}
        if epochs and epochs > MANY_EPOCHS:
            warnings.append(
                f"data.sources.{name} is repeated {epochs:,.1f} times, so the model may learn it "
                f"by heart. Watch val/{name}/loss, or lower its weight."
            )
        if late := [step for step in data.sources[name].weight_from if step >= steps]:
            warnings.append(
                f"data.sources.{name}.weight_from changes at step {min(late):,}, but the run has "
                f"only {steps:,} steps."
            )
    return {"sources": sources, "warnings": warnings}


def source_files(data: TextConfig) -> dict[str, tuple[set[Path], set[Path]]]:
    """The files to train on and to validate on, of each source that has a `path`."""
    found = {}
    for name in sorted(data.sources):
        if (text := data.of_source(name)).path is not None:
            with about_source(name, data.sources[name]):
                trained, held_out = corpus_files(text)
            found[name] = {x.resolve() for x in trained}, {x.resolve() for x in held_out or []}
    return found


def noted_sizes(data: TextConfig, measure: Callable[[list[Path]], Sizes]) -> Sizes:
    """The sizes as the cache has noted them, so that `plan` need not even hash a large corpus.

    If there is no note, or a file has changed since, `measure` gets the files.
    """
    files = sorted({file for parts in source_files(data).values() for file in set.union(*parts)})
    rows: dict[str, Any] = {"batch_size": 1, "micro_batch_size": None, "seq_len": 1}
    key = repr([(name, replace(data.of_source(name), **rows)) for name in sorted(data.sources)])
    return disk_cached(f"sizes {key}", files, cache_folder(data), lambda: measure(files))
