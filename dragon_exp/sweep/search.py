"""Which points a sweep visits: a grid's, or those that Optuna proposes."""

import itertools
from collections.abc import Sequence

from omegaconf import DictConfig

from dragon_exp.errors import UsageError, missing_extra
from dragon_exp.sweep.axes import Axis, Evaluate


def search(config: DictConfig, axes: Sequence[Axis], evaluate: Evaluate) -> None:
    """`config` has the `hydra` node."""
    choice = f"hydra/sweeper={config.hydra.runtime.choices['hydra/sweeper']}"
    target = config.hydra.sweeper.get("_target_", "")
    if target.endswith(".BasicSweeper"):
        _grid(config.hydra.sweeper, axes, evaluate)
    elif target.endswith(".OptunaSweeper"):
        try:
            from dragon_exp.sweep.optuna_search import optuna_search
        except ImportError:  # Optuna is missing, or is version 2
            raise missing_extra(choice, "Optuna 5", "optuna") from None
        optuna_search(config, axes, evaluate)
    else:
        raise UsageError(f"{choice} is not supported. Use basic or optuna.")


def _grid(sweeper: DictConfig, axes: Sequence[Axis], evaluate: Evaluate) -> None:
    # Not Hydra's sweeper, which makes its folder before any check, and stops at a failure.
    if sweeper.max_batch_size is not None:
        raise UsageError(
            "Remove hydra.sweeper.max_batch_size: a sweep checks all its jobs before it starts "
            "one. To limit the jobs that run at once, use --jobs N."
        )
    for axis in axes:
        if axis.values is None:
            raise UsageError(
                f"A grid cannot cover {axis.key}={axis.expression}. List the values, or search "
                "with hydra/sweeper=optuna."
            )
    columns = [[f"{axis.key}={value}" for value in axis.values or ()] for axis in axes]
    evaluate(list(itertools.product(*columns)))
