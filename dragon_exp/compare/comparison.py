"""Runs side by side: the keys that differ, each run's metrics, and their means over seeds."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dragon_exp.compare.settings import Settings, differing
from dragon_exp.runs.scan import ScannedRun

Entry = dict[str, Any]
_AVERAGED = (
    "final_loss",
    "best_loss",
    "bits_per_byte",
    "tokens_per_second",
    "steps_per_second",
    "train_seconds",
    "peak_memory_mb",
)


@dataclass(frozen=True)
class Comparison:
    """Runs and groups are best first. `sources` are in the order of `runs`."""

    runs: list[Entry]
    groups: list[Entry]
    warnings: list[str]
    sources: list[ScannedRun]


def compare(sources: Sequence[ScannedRun]) -> Comparison:
    root = Path(os.path.commonpath([source.folder.path.parent for source in sources]))
    settings = [Settings(source) for source in sources]
    result, execution = differing(settings)
    runs = [
        _entry(source, each, root, result + execution)
        for source, each in zip(sources, settings, strict=True)
    ]
    experiments = defaultdict(list)
    for run, each in zip(runs, settings, strict=True):
        if each.result and each.fingerprint:
            experiments[each.experiment].append(run)
    groups = [(_group(members, result), members) for members in experiments.values()]
    groups.sort(key=lambda pair: _sort_key(pair[0]["final_loss"]["mean"]))
    for index, (_, members) in enumerate(groups):
        for run in members:
            run["group"] = index
    order = sorted(
        range(len(runs)),
        key=lambda i: (runs[i]["status"] != "finished", _sort_key(runs[i]["final_loss"])),
    )
    return Comparison(
        [runs[i] for i in order],
        [group for group, _ in groups],
        _warnings([each for each in settings if each.result and each.fingerprint]),
        [sources[i] for i in order],
    )


def _sort_key(loss: float | None) -> float:
    return math.inf if loss is None else loss


def _entry(source: ScannedRun, settings: Settings, root: Path, keys: Sequence[str]) -> Entry:
    last, best = source.metrics()
    step, tokens, seconds = (last.get(k) for k in ("step", "train/tokens", "perf/train_seconds"))
    return {
        "name": source.folder.path.relative_to(root).as_posix(),
        "path": str(source.folder.path),
        "status": source.status,
        "group": None,
        "seed": settings.value("seed"),
        "config": {_heading(key): settings.value(key) for key in keys},
        "parameters": source.spec_value("model", "parameters"),
        "step": step,
        "tokens": tokens,
        "final_loss": last.get("val/loss"),
        "best_loss": best.get("val/loss"),
        "best_step": best.get("step"),
        "bits_per_byte": last.get("val/bits_per_byte"),
        "train_loss": last.get("train/loss"),
        "train_seconds": seconds,
        "tokens_per_second": tokens / seconds if tokens and seconds else None,
        "steps_per_second": step / seconds if step and seconds else None,
        "problem": source.problem or _skipped(source),
        "peak_memory_mb": last.get("perf/peak_memory_mb"),
    }


def _skipped(source: ScannedRun) -> str | None:
    if not source.skipped or source.status == "running":  # its last line may be half written
        return None
    count, first = len(source.skipped), min(source.skipped)
    return f"Lines of metrics.jsonl that are not rows: {count}, from line {first} on"


def _heading(key: str) -> str:
    """Show `optimizer.name` as `optimizer`, which is how an override names it."""
    return key.removesuffix(".name") if key.count(".") == 1 else key


def _group(members: Sequence[Entry], keys: Sequence[str]) -> Entry:
    """Average the finished runs. Runs of one seed are averaged first, so each seed counts once."""
    seeds = defaultdict(list)
    for run in members:
        if run["status"] == "finished":
            seeds[run["seed"]].append(run)
    shown = [_heading(key) for key in keys if key != "seed"]
    group = {
        "config": {key: members[0]["config"][key] for key in shown},
        "parameters": members[0]["parameters"],
        "n": len(seeds),
        "seeds": sorted(seeds),
        "runs": [run["name"] for run in members],
    }
    for metric in _AVERAGED:
        repeats = ([r[metric] for r in runs if r[metric] is not None] for runs in seeds.values())
        values = [statistics.fmean(each) for each in repeats if each]
        group[metric] = {
            "mean": statistics.fmean(values) if values else None,
            "std": statistics.stdev(values) if len(values) > 1 else None,
        }
    return group


def _warnings(runs: Sequence[Settings]) -> list[str]:
    def values(read: Callable[[Settings], Any]) -> list[str]:
        return list(dict.fromkeys(str(v) for run in runs if (v := read(run)) is not None))

    def listed(found: list[str]) -> str:
        return ", ".join(found[:6]) + ", ..." * (len(found) > 6)

    warnings = []
    fingerprints = values(lambda run: run.fingerprint)
    tokenizers = values(lambda run: run.value("data.tokenizer")) if len(fingerprints) > 1 else []
    if len(tokenizers) > 1:
        warnings.append(
            f"The tokenizers differ ({listed(tokenizers)}), so losses per token do not compare. "
            "On the same text, bits per byte do."
        )
    # A fingerprint changes with the tokenizer, so across tokenizers compare the paths instead.
    names = values(lambda run: [v for k, v in run.content.items() if k != "data.tokenizer"])
    if len(fingerprints) > max(1, len(tokenizers)) or (len(tokenizers) > 1 and len(names) > 1):
        warnings.append("The data differs, so these losses are not measured on the same targets.")
    for key in (
        "data.val_fraction",
        "data.val_max_tokens",
        "data.val_prompts",
        "data.image_size",
        "data.min_area",
    ):
        if len(found := values(lambda run: run.value(key))) > 1:  # noqa: B023
            warnings.append(f"{key} differs ({listed(found)}), and the validation data with it.")
    if len(tasks := values(lambda run: run.kind("task"))) > 1:
        warnings.append(f"The tasks differ ({listed(tasks)}), and each has its own loss.")
    if len(budgets := values(_budget)) > 1:
        warnings.append(
            f"The token budgets differ ({listed(budgets)}), so a lower loss may only mean more "
            "training."
        )
    return warnings


def _budget(run: Settings) -> str:
    rows, length = run.value("trainer.max_steps") * run.value("data.batch_size"), "data.seq_len"
    return f"{rows * run.value(length):,} tokens" if run.value(length) else f"{rows:,} rows"
