"""A run's length is given in steps, tokens or epochs. The stored config has it in steps."""

import math
from collections.abc import Collection
from fractions import Fraction

from omegaconf import DictConfig, OmegaConf

from dragon_exp.config.schema import Config
from dragon_exp.config.sections import TrainerConfig
from dragon_exp.errors import UsageError

_UNSET = {
    name: getattr(TrainerConfig(), name) for name in ("max_steps", "max_tokens", "max_epochs")
}


def keep_overridden_length(config: DictConfig, overridden: Collection[str]) -> None:
    """Let an override of one of the three keys replace a preset's value for another."""
    trainer = config.get("trainer")
    if not isinstance(trainer, DictConfig):
        return  # parsing says what is wrong
    values = dict(trainer.items_ex(resolve=False))
    named = [name for name in _UNSET if values.get(name) is not None]
    given = [name for name in named if f"trainer.{name}" in overridden]
    _refuse_several(given)
    for name in _UNSET.keys() & values.keys():
        is_replaced = given and name not in given
        if is_replaced or (named and name not in named):
            trainer[name] = _UNSET[name]
    is_derived = set(given or named) - {"max_steps"}
    if is_derived and "trainer.max_steps}" in repr(OmegaConf.to_container(config)):
        raise UsageError(
            f"${{trainer.max_steps}} is not known yet when trainer.{min(is_derived)} gives the "
            "steps. Write a number in its place."
        )


def check_length(config: Config) -> None:
    trainer = config.trainer
    _refuse_several([name for name, unset in _UNSET.items() if getattr(trainer, name) != unset])
    if trainer.max_tokens is not None and config.data.seq_len is None:
        raise UsageError(
            f"trainer.max_tokens needs rows of data.seq_len tokens, and data={config.data.name} "
            "has none. Use trainer.max_steps or trainer.max_epochs."
        )


def _refuse_several(names: list[str]) -> None:
    if len(names) > 1:
        raise UsageError(
            f"trainer.{names[0]} and trainer.{names[1]} both give the run's length. Set one of "
            "them to null."
        )


def set_steps(config: Config, rows: Fraction) -> None:
    """Make the run as long as it takes to train on this many rows."""
    trainer = config.trainer
    trainer.max_steps = math.ceil(rows / config.data.batch_size)
    trainer.max_tokens = trainer.max_epochs = None
