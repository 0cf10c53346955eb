"""A bundle: runs in order, where one may start from the weights of an earlier one."""

import dataclasses
import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dragon_exp.config.compose import Sources, escaped, key_of, quote
from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import conflicts
from dragon_exp.errors import UsageError, errors_prefixed, suggest
from dragon_exp.launch.check_config import check_config
from dragon_exp.launch.compose_config import compose_config
from dragon_exp.launch.resolve_config import fill_auto_keys
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.signals import Signals
from dragon_exp.sweep.axes import FOLDER_KEYS, last_of_each
from dragon_exp.sweep.bundle_file import Bundle, BundleStage
from dragon_exp.sweep.local import Pool, refuse_launchers
from dragon_exp.sweep.state import as_job_of
from dragon_exp.sweep.status import JobStatus

BUNDLE_FORMAT = 1


@dataclass(frozen=True)
class BundleResult:
    dir: Path
    stages: list[JobStatus]
    signal: int  # the signal that stopped the bundle, or 0

    @property
    def status(self) -> str:
        found = {stage.status for stage in self.stages}
        return "failed" if "failed" in found else "finished" if found == {"finished"} else "stopped"

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.signal else int(self.status == "failed")


def run_bundle(
    bundle: Bundle, overrides: Sequence[str], sources: Sources, trust_code: bool = False
) -> BundleResult:
    """`overrides` win over the file's. KEY=VALUE is for every stage, STAGE:KEY=VALUE for one."""
    refuse_launchers("bundle")
    naming = [each for each in [*bundle.overrides, *overrides] if key_of(each) in FOLDER_KEYS]
    naming = last_of_each([f"run.name={quote(escaped(bundle.name))}", *naming])
    folder = RunFolder.of(check_config(compose_config(naming, Sources())).run)
    pool = Pool()
    with ExitStack() as stack:
        if is_locked := bool(folder.read_state("bundle", BUNDLE_FORMAT)):
            stack.enter_context(folder.writing())
        configs: dict[str, Config] = {}
        for stage in bundle.stages:
            with errors_prefixed(f"Stage {stage.name}"):
                given = _overrides(bundle, stage, overrides, folder)
                earlier = configs.get(stage.init_from or "")
                config = check_config(compose_config(given, sources, trust_code, earlier))
                configs[stage.name] = config = as_job_of(config, folder, stage.name)
                if config.run.init_from and not stage.init_from:
                    config.run.init_from = _external_init_from(config, folder)
        other_data = _dry_run_stages(bundle, configs, pool)
        if not is_locked:
            stack.enter_context(folder.writing())
        signals = stack.enter_context(Signals().listening())
        log.info(f"Bundle {folder.path}")
        return _run(bundle, configs, other_data, folder, pool, signals)


def _overrides(
    bundle: Bundle, stage: BundleStage, given: Sequence[str], folder: RunFolder
) -> list[str]:
    names, own = [each.name for each in bundle.stages], []
    for override in given:
        name, colon, key = override.partition("=")[0].partition(":")
        if not colon:
            continue
        if name not in names:
            raise UsageError(f"{override} names no stage.{suggest(name, names)}")
        if key in FOLDER_KEYS or (
            name == stage.name and key == "run.init_from" and stage.init_from
        ):
            raise UsageError(f"The bundle decides {name}:{key}. Remove it.")
        if name == stage.name:
            own.append(override.partition(":")[2])
    shared = [each for each in given if ":" not in key_of(each)]
    paths = {"run.dir": stage.name, "run.init_from": stage.init_from}
    placed = [f"{k}={quote(escaped(str(folder.path / v)))}" for k, v in paths.items() if v]
    return last_of_each([*bundle.overrides, *stage.overrides, *shared, *own, *placed])


def _external_init_from(config: Config, folder: RunFolder) -> str | None:
    """The path that run.init_from led to at first. Each stage moves the link `outputs/latest`."""
    source, run = user_path(config.run.init_from or "").resolve(), RunFolder.of(config.run)
    is_moved = run.holds_run() and source.is_relative_to(folder.path)
    return run.config().run.init_from if is_moved else str(source)


def _dry_run_stages(bundle: Bundle, configs: dict[str, Config], pool: Pool) -> set[str]:
    """Check every stage, and return those whose stored run had other data."""
    machine = pool.prepare(list(configs.values()))
    from dragon_exp.sweep.dry_run import DryRun, dry_run

    done: dict[str, DryRun] = {}
    for stage in bundle.stages:
        with errors_prefixed(f"Stage {stage.name}"):
            done[stage.name] = dry_run(
                configs[stage.name], machine, done.get(stage.init_from or "")
            )
    return {name for name, checked in done.items() if checked.has_other_data}


def _run(
    bundle: Bundle,
    configs: dict[str, Config],
    other_data: set[str],
    folder: RunFolder,
    pool: Pool,
    signals: Signals,
) -> BundleResult:
    stored = folder.read_state("bundle", BUNDLE_FORMAT)
    started_from: dict[str, Any] = stored.get("started_from", {})
    outcomes = {name: JobStatus(folder.path / name, "waiting") for name in configs}

    def record(status: str) -> None:
        stages = [outcome.to_json() for outcome in outcomes.values()]
        state = {"name": bundle.name, "status": status, "stages": stages}
        folder.write_state("bundle", BUNDLE_FORMAT, state | {"started_from": started_from})

    for stage in itertools.takewhile(lambda _: not signals.received, bundle.stages):
        name, config = stage.name, configs[stage.name]
        run, weights = RunFolder.of(config.run), _weights_id(folder, stage.init_from)
        if run.holds_run():
            resolved = fill_auto_keys(config, run, run.config())
            changed = conflicts(run.config(), resolved)
            if stage.init_from:  # those weights are compared by their id, not by their path
                changed.pop("run.init_from", None)
            changes = list(changed.values())
            changes += ["its data"] * (name in other_data)
            changes += ["the weights that it starts from"] * (started_from.get(name) != weights)
            if changes:
                aside = _move_to_superseded(run)
                log.info(f"\nStage {name} has changed ({'; '.join(changes)}), and starts over.")
                log.info(f"Its earlier run is now {aside}")
            elif _is_done(resolved, run):  # even if its checkpoints were removed since
                log.info(f"Stage {name} has finished already.")
                outcomes[name] = JobStatus.of(run)
                continue
            elif stage.init_from:  # the bundle's folder may have moved
                config.run.init_from = run.config().run.init_from
        started_from[name] = weights
        outcomes[name] = dataclasses.replace(outcomes[name], status="running")
        record("running")
        ended = list(pool.run([config], signals))  # empty if a signal came before the start
        outcomes[name] = ended[0] if ended else JobStatus.of(run)
        (log.warning if outcomes[name].error else log.info)(f"Stage {name} {outcomes[name]}")
        if outcomes[name].status != "finished":
            break
    number = signals.received or max(outcome.signal for outcome in outcomes.values())
    result = BundleResult(folder.path, list(outcomes.values()), number)
    record(result.status)
    return result


def _is_done(config: Config, run: RunFolder) -> bool:
    outcome = JobStatus.of(run)
    return outcome.status == "finished" and outcome.step >= config.trainer.max_steps


def _weights_id(folder: RunFolder, stage: str | None) -> dict[str, Any] | None:
    """The run id and the last step of a finished stage, which identify its weights."""
    if stage is None:
        return None
    run = RunFolder(folder.path / stage)
    return {"id": run.spec()["id"], "step": run.summary()["step"]}


def _move_to_superseded(run: RunFolder) -> Path:
    old = run.path.parent / ".superseded"
    old.mkdir(exist_ok=True)
    places = (old / f"{run.path.name}-{number}" for number in itertools.count(1))
    with run.writing():
        return run.path.rename(next(place for place in places if not place.exists()))
