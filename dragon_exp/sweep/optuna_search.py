"""`hydra/sweeper=optuna`: run the points that an Optuna study proposes."""

import math
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import optuna
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.errors import HydraException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from dragon_exp.config.compose import PLUGINS
from dragon_exp.config.yaml_files import read_yaml
from dragon_exp.errors import UsageError, suggest
from dragon_exp.runs.console import log
from dragon_exp.sweep.axes import Axis, Evaluate
from dragon_exp.sweep.hydra_options import read_options

# Sampler keys that Optuna still accepts, but ignores unless they have these values.
_FIXED_BY_OPTUNA = {"consider_prior": True, "restart_strategy": None, "inc_popsize": 2}


def optuna_search(config: DictConfig, axes: Sequence[Axis], evaluate: Evaluate) -> None:
    """`config` has the `hydra` node."""
    options = _checked_options(config.hydra.sweeper)
    if not (axes or options.get("custom_search_space") or options.get("search_space")):
        raise UsageError("There is nothing to search. Try 'optimizer.lr=interval(1e-4,1e-2)'.")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        space = {key: _distribution(**raw) for key, raw in options.get("search_space", {}).items()}
        space |= {axis.key: _distribution_of(axis) for axis in axes}
        sampler, n_trials = _sampler(options), options["n_trials"]
        if is_grid := isinstance(sampler, partial):
            counts = {axis.key: len(axis.values or ()) for axis in axes}
            grid = {key: _grid_values(key, each, counts.get(key)) for key, each in space.items()}
            sampler, n_trials = sampler(grid), min(n_trials, math.prod(map(len, grid.values())))
        custom = options.get("custom_search_space")
        suggest_more = custom and instantiate({"_target_": custom, "_partial_": True})
    except UsageError:
        raise
    except (HydraException, TypeError, ValueError) as error:
        raise UsageError(f"Cannot set up hydra.sweeper: {error.__cause__ or error}") from None
    study = optuna.create_study(
        storage=_storage(options["storage"]) if "storage" in options else None,
        sampler=sampler,
        study_name=options.get("study_name"),
        load_if_exists=True,
    )
    for done in range(0, n_trials, options["n_jobs"]):
        trials = []
        for _ in range(min(options["n_jobs"], n_trials - done)):
            trials.append(study.ask(space))
            if suggest_more:
                suggest_more(config, trials[-1])
        points = [[f"{key}={value}" for key, value in trial.params.items()] for trial in trials]
        for trial, loss in zip(trials, evaluate(points), strict=True):
            # At its last point a grid calls `study.stop`, which raises outside `study.optimize`.
            with suppress(*[RuntimeError] * is_grid):
                study.tell(trial, loss)
    best = {"name": "optuna", "best_params": study.best_params, "best_value": study.best_value}
    OmegaConf.save(best, Path(config.hydra.sweep.dir, "optimization_results.yaml"))


def _checked_options(node: DictConfig) -> dict[str, Any]:
    options = read_options(node, "hydra.sweeper")
    known = ["sampler", *read_yaml(PLUGINS / "sweeper" / "optuna.yaml")]
    for key in options.keys() - known:
        raise UsageError(f"There is no key hydra.sweeper.{key}.{suggest(key, known)}")
    if options.get("direction") != "minimize":
        raise UsageError("hydra.sweeper.direction must be minimize: the objective is val/loss.")
    if options.get("max_failure_rate"):
        raise UsageError("Remove hydra.sweeper.max_failure_rate: no failed trial ends a search.")
    if min(options.get("n_trials", 0), options.get("n_jobs", 0)) < 1:
        raise UsageError("hydra.sweeper.n_trials and n_jobs must be at least 1.")
    storage = None if OmegaConf.is_interpolation(node, "storage") else options.get("storage")
    if isinstance(storage, str) and urlsplit(storage).password:  # W&B records the command line
        raise UsageError(
            "hydra.sweeper.storage holds a password. Put the address in the environment, and "
            "give 'hydra.sweeper.storage=${oc.env:NAME}'."
        )
    return options


def _sampler(options: Mapping[str, Any]) -> Any:
    node = options.get("sampler", {})
    arguments = read_options(node, "hydra.sweeper.sampler")
    if "_target_" not in arguments:
        raise UsageError("hydra.sweeper.sampler has no _target_. Try hydra/sweeper/sampler=tpe.")
    if "seed" in node and "storage" not in options:
        arguments.setdefault("seed", 0)  # so that the same command finds its trials again
    for key, value in _FIXED_BY_OPTUNA.items():
        if arguments.pop(key, value) != value:
            raise UsageError(f"Remove hydra.sweeper.sampler.{key}: Optuna now ignores it.")
    arguments.pop("n_ehvi_candidates", None)  # motpe.yaml passes it on as n_ei_candidates
    return instantiate(arguments, _convert_="all")


def _distribution(
    type: str,
    choices: Any = (),
    low: Any = None,
    high: Any = None,
    log: bool = False,
    step: Any = None,
) -> Any:
    """The arguments are those of an entry in `hydra.sweeper.search_space`."""
    step = None if log else step
    if type == "categorical":
        return CategoricalDistribution(choices)
    if type == "int":
        return IntDistribution(int(low), int(high), log, int(step or 1))
    if type == "float":
        return FloatDistribution(low, high, log, step)
    raise ValueError(f"type must be int, float or categorical, not {type}.")


def _distribution_of(axis: Axis) -> Any:
    """As in Hydra's plug-in, a range includes its end. Stored studies depend on that."""
    override = OverridesParser.create().parse_override(f"{axis.key}={axis.expression}")
    sweep: Any = override.value()
    if override.is_interval_sweep():
        numbers = {"low": sweep.start, "high": sweep.end}
    elif override.is_range_sweep() and not sweep.shuffle:
        numbers = {"low": sweep.start, "high": sweep.stop, "step": sweep.step}
    else:
        return _distribution("categorical", list(override.sweep_iterator(Transformer.encode)))
    kind = "int" if all(isinstance(number, int) for number in numbers.values()) else "float"
    return _distribution(kind, **numbers, log=override.is_interval_sweep() and "log" in sweep.tags)


def _grid_values(key: str, distribution: Any, count: int | None) -> Sequence[Any]:
    """`count` is how many values the range has, if an override gave it."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices
    low, step = distribution.low, distribution.step
    if step is None or distribution.log:
        raise UsageError(f"hydra/sweeper/sampler=grid cannot cover {key}. List its values.")
    count = count or int((distribution.high - low) // step)
    return [low + index * step for index in range(count)]


def _storage(given: str | dict[str, Any]) -> Any:
    """Open the study's database. An SQLite file from an older Optuna is upgraded first."""
    try:
        if not isinstance(given, str):
            return instantiate(given, _convert_="all")
        try:
            return optuna.storages.RDBStorage(given)
        except RuntimeError as error:
            # A server may hold other people's studies, so upgrading it is the user's decision.
            if not given.startswith("sqlite") or "storage upgrade" not in str(error):
                raise
        _upgrade_sqlite(given)
        return optuna.storages.RDBStorage(given)
    except (SQLAlchemyError, ImportError, HydraException) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"Cannot use hydra.sweeper.storage: {cause}. Check its address.") from None
    except (RuntimeError, OSError) as error:
        raise UsageError(f"Cannot use hydra.sweeper.storage: {error}") from None


def _upgrade_sqlite(address: str) -> None:
    file = Path(str(make_url(address).database))
    backup = file.with_name(f"{file.name}.before-upgrade")
    if not backup.exists():  # or a second try would overwrite it with a half-upgraded file
        shutil.copy2(file, backup)
    log.info(f"Upgrading {file} for Optuna {optuna.__version__}. The old file is kept as {backup}")
    # In a process of its own, since the migration reconfigures Python's logging.
    command = ["-c", "import optuna.cli; exit(optuna.cli.main())", "storage", "upgrade"]
    subprocess.run([sys.executable, *command, "--storage", address], check=False)
