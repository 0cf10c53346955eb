"""Which points a sweep visits: a grid's, or those that Hydra's Optuna sweeper proposes."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast
from urllib.parse import urlsplit

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from dragon_exp.errors import UsageError
from dragon_exp.sweep.axes import Axis

# Runs a batch of points, each a list of overrides, and returns their losses.
Evaluate = Callable[[Sequence[Sequence[str]]], list[float]]


def hydra_context(loader: Any = None) -> HydraContext:
    """What a plugin is set up with. Hydra has no public way to make one outside `hydra.main`."""
    return HydraContext(config_loader=loader, callbacks=Callbacks())


def search(config: DictConfig, axes: Sequence[Axis], evaluate: Evaluate) -> None:
    """`config` has the `hydra` node."""
    choice = config.hydra.runtime.choices["hydra/sweeper"]
    target = config.hydra.sweeper._target_
    if target.endswith(".BasicSweeper"):
        _grid(config.hydra.sweeper, axes, evaluate)
    elif target.endswith(".OptunaSweeper"):
        _optuna(copy.deepcopy(config), axes, evaluate)
    else:
        raise UsageError(f"hydra/sweeper={choice} is not supported. Use basic or optuna.")


def _grid(sweeper: DictConfig, axes: Sequence[Axis], evaluate: Evaluate) -> None:
    # Hydra's basic sweeper makes its folder before any check, and ends at the first failure.
    if sweeper.max_batch_size is not None:
        raise UsageError("hydra.sweeper.max_batch_size would put checks off. Use --jobs N.")
    for axis in axes:
        if axis.values is None:
            raise UsageError(
                f"A grid cannot cover {axis.key}={axis.expression}. List the values, or search "
                "with hydra/sweeper=optuna."
            )
    columns = [[f"{axis.key}={value}" for value in axis.values or ()] for axis in axes]
    evaluate(list(itertools.product(*columns)))


class _Launcher:
    """Stands where the sweeper has its launcher."""

    def __init__(self, evaluate: Evaluate) -> None:
        self.evaluate = evaluate

    def launch(self, points: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        losses = self.evaluate(points)
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=loss) for loss in losses]


def _optuna(config: DictConfig, axes: Sequence[Axis], evaluate: Evaluate) -> None:
    import optuna
    from sqlalchemy.exc import SQLAlchemyError

    options = config.hydra.sweeper
    if str(getattr(options.direction, "name", options.direction)) != "minimize":
        raise UsageError("hydra.sweeper.direction must be minimize: the objective is val/loss.")
    if options.max_failure_rate:
        raise UsageError("Remove hydra.sweeper.max_failure_rate: no failed trial ends a search.")
    if min(options.n_trials, options.n_jobs) < 1:
        raise UsageError("hydra.sweeper.n_trials and n_jobs must be at least 1.")
    storage = None if OmegaConf.is_interpolation(options, "storage") else options.storage
    if isinstance(storage, str) and urlsplit(storage).password:  # W&B records the command line
        raise UsageError(
            "hydra.sweeper.storage holds a password. Put the address in the environment, and "
            "give 'hydra.sweeper.storage=${oc.env:NAME}'."
        )
    if not (axes or options.custom_search_space or options.search_space):
        raise UsageError("There is nothing to search. Try 'optimizer.lr=interval(1e-4,1e-2)'.")
    if options.storage is None and options.sampler.get("seed", 0) is None:
        options.sampler.seed = 0  # the same command then proposes, and finds, the same trials
    options.params = None  # they are among the axes
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=hydra_context(), task_function=evaluate, config=config
        )
    except HydraException as error:
        raise UsageError(f"Cannot set up hydra.sweeper: {error.__cause__ or error}") from None
    # Hydra loads launchers only from its own namespace package, so ours is put in afterwards.
    cast(Any, sweeper).sweeper.launcher = _Launcher(evaluate)
    try:
        sweeper.sweep([f"{axis.key}={axis.expression}" for axis in axes])
    except SQLAlchemyError as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"Cannot use hydra.sweeper.storage: {cause}. Check its address.") from None
