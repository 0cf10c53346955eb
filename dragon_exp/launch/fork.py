"""run.fork_from: a new run that continues from another run's checkpoint. Needs no torch."""

import copy
import fnmatch
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dragon_exp.config.parse import to_dict
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config, GroupConfig
from dragon_exp.config.tags import GROUP_ORDER, differences, result_keys
from dragon_exp.errors import UsageError, errors_prefixed
from dragon_exp.runs.checkpoints import Checkpoint
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import StoredModel, find_stored

# Result keys that a fork may change: the optimizer's state and the place in the data stay valid.
_MAY_CHANGE = (
    *("schedule.*", "groups.*", GROUP_ORDER, "callbacks.*", "run.*", "seed"),
    *("trainer.max_steps", "trainer.val_every", "model.dropout", "data.val_max_tokens"),
    *("data.sources.*.weight", "data.sources.*.weight_from", "data.sources.*.val_max_tokens"),
    *(f"optimizer.{key}" for key in ("lr", "weight_decay*", "clip_*", "betas", "eps", "momentum")),
)


def find_parent(config: Config) -> StoredModel:
    """The checkpoint that run.fork_from names."""
    assert config.run.fork_from is not None
    with errors_prefixed("run.fork_from"):
        parent = find_stored(config.run.fork_from)
    if parent.kind != "checkpoint":
        raise UsageError(
            f"run.fork_from needs a checkpoint, and {parent.path} has no optimizer state. To "
            "start from its weights, use run.init_from."
        )
    return parent


def fork_point(config: Config, folder: RunFolder) -> tuple[str, int, Config]:
    """The checkpoint's path, its step, and the config of the steps before it.

    A fork that has started answers from its own folder, since the parent may be gone or further on.
    """
    given = user_path(config.run.fork_from or "", "run.fork_from")
    if folder.holds_run() and (record := folder.spec().get("fork")):
        stored = folder.config()
        first = Path(stored.run.fork_from or "")
        has_moved_on = given.name in ("last", "best") and given.parent.resolve() == first.parent
        if has_moved_on or "latest" in given.parts or first.is_relative_to(given.resolve()):
            return str(first), record["step"], stored
    parent = find_parent(config)
    if parent.path.is_relative_to(folder.path) and folder.holds_run():
        raise UsageError(
            f"run.fork_from names a checkpoint of {folder.path}, which is this run's own folder. "
            "Give the fork another run.name."
        )
    return str(parent.path), parent.step, parent.config


def inheritance(parent: Config, step: int, replaced: Collection[str]) -> dict[str, Any]:
    """The sections that a fork's config starts from, without the `replaced` groups."""
    config = copy.deepcopy(parent)
    trainer, total = config.trainer, config.schedule.total_steps
    trainer.stop_at = trainer.max_time = None
    for schedule in config.schedules():
        if schedule.total_steps == total == trainer.max_steps:
            schedule.total_steps = None  # it was as long as the run, and stays so
    if "freeze" in replaced:
        for name, group in list(config.groups.items()):
            group.freeze_from = group.freeze_until = None
            if group == GroupConfig(match=group.match):
                del config.groups[name]
    config.data.drop_history(step)
    sections = {k: v for k, v in to_dict(config).items() if k not in (*replaced, "run")}
    # The parent may be someone else's run.
    for section, key in (("data", "cache_dir"), ("logger", "entity")):
        node = sections.get(section, {})
        if node.get(key) and "_target_" not in node:
            log.warning(f"A fork does not inherit {section}.{key}={node[key]}. Give it to keep it.")
            node[key] = None
    return sections


def resolve_fork(config: Config, folder: RunFolder) -> None:
    """Make `config` describe the whole run, the parent's steps included."""
    config.run.fork_from, step, earlier = fork_point(config, folder)
    for schedule in config.schedules():
        schedule.fork_at(step)
    config.model.keep_as_stored(earlier.model)
    config.data.keep_reading_as(earlier.data)
    config.data.add_history(step, earlier.data)
    config.data.check(config)


def check_fork(config: Config, parent: StoredModel, dataset: Any) -> list[str]:
    """Refuse a fork that could not keep the parent's state. Returns the keys that it changes."""
    for key in ("max_steps", "stop_at"):
        if (last := getattr(config.trainer, key)) is not None and last <= parent.step:
            raise UsageError(
                f"trainer.{key} is {last}, and the fork starts at step {parent.step}. Steps count "
                "from the parent's start, so raise it."
            )
    changed = differences(result_keys(parent.config), result_keys(config))
    sources = getattr(parent.config.data, "sources", {})
    added = getattr(config.data, "sources", {}).keys() - sources.keys()
    allowed = [*_MAY_CHANGE, *(f"data.sources.{name}.*" for name in added)]
    if config.task.carries_state:  # another seed would give each row's state to other text
        allowed.remove("seed")
    fixed = [
        line
        for key, line in changed.items()
        if not any(fnmatch.fnmatchcase(key, each) for each in allowed)
    ]
    if fixed:
        raise UsageError(
            f"A fork keeps the optimizer's state and the place in the data, so it cannot change "
            f"{'; '.join(fixed)}. To start from the weights alone, use run.init_from."
        )
    if (dataset.fingerprint_of(sources) if added else dataset.fingerprint) != parent.fingerprint:
        raise UsageError(
            f"{parent.path} was trained on other data: {config.data.fingerprint_mismatch}. To "
            "train its weights on new data, use run.init_from."
        )
    return [line for key, line in changed.items() if not key.startswith("run.")]


def fork_record(checkpoint: Checkpoint) -> dict[str, Any]:
    """`fork` in spec.json. A checkpoint that was copied out of its run names no run."""
    parent = RunFolder(checkpoint.path.parent.parent)
    has_run = checkpoint.path.parent == parent.checkpoints and parent.holds_run()
    return {
        "checkpoint": str(checkpoint.path),
        "step": checkpoint.step,
        "run": str(parent.path) if has_run else None,
        "id": parent.spec().get("id") if has_run else None,
    }
