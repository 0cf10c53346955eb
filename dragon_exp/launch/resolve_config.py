"""Fill in a config's null and `auto` result keys, so that the stored config repeats the run."""

import copy
from fractions import Fraction

from dragon_exp.config.layout import Layout, Machine, resolve_layout
from dragon_exp.config.paths import user_path
from dragon_exp.config.run_length import set_steps
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.launch.fork import resolve_fork
from dragon_exp.launch.starting_weights import find_start
from dragon_exp.runs.folder import RunFolder


def resolve_config(
    config: Config, folder: RunFolder, machine: Machine
) -> tuple[Config, Layout, Config | None]:
    """The config to store, its layout on this machine, and the config that `folder` has stored."""
    stored = folder.config() if folder.holds_run() else None
    config = fill_auto_keys(config, folder, stored)
    return config, resolve_layout_and_precision(config, machine), stored


def resolve_layout_and_precision(config: Config, machine: Machine) -> Layout:
    """The layout. Its precision is written into `config`, since the result depends on it."""
    layout = resolve_layout(config, machine)
    config.trainer.precision = layout.precision  # type: ignore[assignment]
    return layout


def fill_auto_keys(config: Config, folder: RunFolder, stored: Config | None) -> Config:
    """A copy with a name, absolute paths and lengths in steps. A continued run keeps `stored`'s."""
    config = with_absolute_paths(config)
    if stored:
        config.data.keep_reading_as(stored.data)
        config.model.keep_as_stored(stored.model)
    run = config.run
    run.name = run.name or (stored.run.name if stored else folder.path.name)
    run.root = str(user_path(run.root).absolute())
    run.dir = None if run.dir is None else str(folder.path)
    if run.init_from is not None:
        source = user_path(run.init_from, "run.init_from").resolve()
        # When the command is repeated, `init_from=outputs/latest` points at this run itself.
        is_itself = stored is not None and source.is_relative_to(folder.path)
        run.init_from = stored.run.init_from if stored and is_itself else str(source)
    if run.fork_from is not None:
        resolve_fork(config, folder)
    if stored and config.trainer.precision == "auto":
        config.trainer.precision = stored.trainer.precision
    if (tokens := config.trainer.max_tokens) is not None:
        set_steps(config, Fraction(tokens, config.data.seq_len))
    if (epochs := config.trainer.max_epochs) is not None:
        set_steps(config, Fraction(str(epochs)) * _rows_in_epoch(config, folder))
    total = stored.schedule.total_steps if stored else config.trainer.max_steps
    for schedule in config.schedules():
        schedule.total_steps = schedule.total_steps or config.schedule.total_steps or total
    for node in config.nodes():
        node.resolve(config)
    return config


def _rows_in_epoch(config: Config, folder: RunFolder) -> int:
    # These import torch.
    from dragon_exp.data.build import build_dataset
    from dragon_exp.data.reading.report import repeating
    from dragon_exp.seeds import restoring_generators

    with restoring_generators(), repeating():
        dataset = build_dataset(config, find_start(config, folder)[1])
    if not (rows := getattr(dataset, "training_rows", None)):
        raise UsageError(
            f"trainer.max_epochs needs data of a known size, and data={config.data.name} states "
            "no training_rows. Use trainer.max_steps."
        )
    return int(rows)


def with_absolute_paths(config: Config) -> Config:
    """A copy whose paths do not depend on the current folder."""
    config = copy.deepcopy(config)
    for node in config.nodes():
        node.make_paths_absolute()
    return config
