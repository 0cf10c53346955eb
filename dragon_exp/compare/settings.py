"""Which config keys tell runs apart, and which runs differ only in their seed."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dragon_exp.config.fields import keys_of
from dragon_exp.config.parse import to_dict
from dragon_exp.config.schema import GroupConfig
from dragon_exp.config.tags import GROUP_ORDER, data_keys, result_keys
from dragon_exp.runs.scan import ScannedRun

FINGERPRINT = "data.fingerprint"
_GROUP_DEFAULTS = to_dict(GroupConfig())
# Execution keys that get no column, since they do not change how a step runs.
_HIDDEN = ("data.cache_dir", "trainer.stop_at", "trainer.max_time")


class Settings:
    """A run's config as dotted keys, split by tag."""

    def __init__(self, run: ScannedRun) -> None:
        config = run.config
        self.result: dict[str, Any] = {}
        self.content: dict[str, Any] = {}  # keys that name the data, such as its path
        self.execution: dict[str, Any] = {}
        self.fingerprint = run.spec_value("data", "fingerprint")
        if config is not None:
            self.result, self.content = result_keys(config), data_keys(config)
            self.execution["parallel.name"] = config.parallel.name
            for section in ("parallel", "memory", "model", "data", "task", "trainer"):
                node = getattr(config, section)
                for name, key in keys_of(node).items():
                    dotted = f"{section}.{name}"
                    if key.options.get("by_content"):
                        self.content[dotted] = getattr(node, name)
                    elif key.tag == "execution" and dotted not in _HIDDEN:
                        self.execution[dotted] = to_dict(getattr(node, name))
        self.all = self.execution | self.result | self.content | {FINGERPRINT: self.fingerprint}

    def kind(self, section: str) -> Any:
        return self.all.get(f"{section}.name") or self.all.get(f"{section}._target_")

    def value(self, key: str) -> Any:
        section, _, name = key.partition(".")
        return self.kind(section) if name == "name" else self.all.get(key)

    @property
    def experiment(self) -> str:
        """A text that is equal for runs that differ only in their seed and in execution keys."""
        # A null key counts as a missing one, since `parallel=fsdp` adds some null keys.
        keys = {k: v for k, v in self.result.items() if k != "seed" and v is not None}
        return _text([keys, self.fingerprint])


def differing(runs: Sequence[Settings]) -> tuple[list[str], list[str]]:
    """The result keys, and the execution keys, that are worth a column."""
    runs = [run for run in runs if run.result]
    result = _varying(runs, [key for run in runs for key in run.result])
    if all(run.value("schedule.total_steps") == run.value("trainer.max_steps") for run in runs):
        result = [key for key in result if key != "schedule.total_steps"]
    execution = _varying(runs, [key for run in runs for key in run.execution])
    result = [*_data_keys([run for run in runs if run.fingerprint]), *result]
    sections = list(dict.fromkeys(key.partition(".")[0] for run in runs for key in run.result))
    result.sort(key=lambda key: (key == "seed", sections.index(key.partition(".")[0])))
    return result, [key for key in execution if key not in result]


def _varying(runs: Sequence[Settings], keys: Sequence[str]) -> list[str]:
    named = (key.replace("._target_", ".name") if key.count(".") == 1 else key for key in keys)
    return [key for key in dict.fromkeys(named) if _varies(runs, key)]


def _varies(runs: Sequence[Settings], key: str) -> bool:
    section, _, name = key.partition(".")
    if key == GROUP_ORDER:
        orders = {tuple(run.result[key]) for run in runs if key in run.result}
        return len(orders) > len({frozenset(order) for order in orders})
    if section == "groups":  # a run without the group acts as one that has its defaults
        default = _GROUP_DEFAULTS.get(name.partition(".")[2])
        return len({_text(run.all.get(key, default)) for run in runs}) > 1
    if name != "name":  # compare Muon's `momentum` only among the runs that use Muon
        kinds = {run.kind(section) for run in runs if key in run.all}
        runs = [run for run in runs if run.kind(section) in kinds]
    return len({_text(run.value(key)) for run in runs}) > 1


def _data_keys(runs: Sequence[Settings]) -> list[str]:
    """The keys that show that the data differs: paths, or the fingerprint if a path is reused."""
    if len({_text(run.fingerprint) for run in runs}) < 2:
        return []
    keys = _varying(runs, [key for run in runs for key in run.content])
    naming = [*keys, *{key for run in runs for key in run.result if key.startswith("data.")}]
    contents = defaultdict(set)
    for run in runs:
        contents[_text([run.value(key) for key in naming])].add(_text(run.fingerprint))
    return [*keys, FINGERPRINT] if any(len(each) > 1 for each in contents.values()) else keys


def _text(value: Any) -> str:
    if not isinstance(value, dict | list):
        return repr(value)
    # The round trip makes all keys strings: keys of mixed types cannot be sorted.
    return json.dumps(json.loads(json.dumps(value, default=str)), sort_keys=True)
