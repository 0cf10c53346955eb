"""`python -m dragon_exp [overrides]`"""

import argparse
import textwrap
from importlib import metadata

from dragon_exp.cli import completion
from dragon_exp.cli.options import COMMANDS, PROGRAM, Parser, add_config, config_of, sources_of
from dragon_exp.cli.output import code_flags, display_path, print_next, resume_arguments
from dragon_exp.config.compose import SWEEPS, group_choices, print_info
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.launch.cluster import Launcher, find_launcher
from dragon_exp.launch.run import launch
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder, to_yaml
from dragon_exp.runs.job import Result
from dragon_exp.runs.rows import read_rows

EXAMPLES = [
    "",
    "data.path=my_texts/ trainer.max_steps=2000 run.name=first",
    "model=gpt_tiny optimizer=muon optimizer.lr=3e-3",
    "parallel=fsdp",
    "run.init_from=outputs/first groups.embed.freeze_until=100",
    "-m optimizer=adamw,muon optimizer.lr=1e-3,3e-3 seed=0,1",
    "-m -cn lr_grid --jobs auto",
    "generate outputs/latest --prompt 'def '",
]
TOPICS = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


def parser() -> Parser:
    groups = (
        textwrap.fill(
            ", ".join(choices), 88, initial_indent=f"  {group:<12}", subsequent_indent=" " * 14
        )
        for group, choices in group_choices().items()
    )
    epilog = [
        "commands (each has --help):",
        *(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()),
        "\ngroups (GROUP=CHOICE; --cfg job lists the keys):",
        *groups,
        "\nexamples:",
        *(f"  {PROGRAM} {example}".rstrip() for example in EXAMPLES),
    ]
    parser = Parser(
        PROGRAM,
        usage="%(prog)s [COMMAND] [KEY=VALUE ...] [options]",
        description="Train a Dragon Hatchling (BDH) model, a GPT, or your own.",
        epilog="\n".join(epilog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_config(parser)
    add = parser.add_argument
    add("--multirun", "-m", action="store_true", help="sweep over KEY=A,B and KEY=range(1,4)")
    add("--jobs", "-j", type=_jobs, metavar="N", help="jobs side by side; auto is one a GPU")
    add("--sweeps-dir", action="store_true", help="print the folder of the ready sweeps")
    add("--version", action="store_true", help="print the version")
    add("--cfg", "-c", choices=["job"], help="print the config, and do not train")
    add(
        "--info",
        "-i",
        nargs="?",
        const="all",
        metavar="TOPIC",
        help=f"print Hydra's report: {', '.join(TOPICS)}",
    )
    add(
        "--shell-completion",
        "-sc",
        choices=completion.ACTIONS,
        metavar="install=bash",
        help='eval "$(dragon-exp -sc install=bash)" turns on tab completion',
    )
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always resolves
    return parser


def _jobs(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError("must be auto, or a whole number above 0")
    return text if text == "auto" else int(text)


def run(options: argparse.Namespace) -> int:
    if options.sweeps_dir or options.version:
        print(SWEEPS if options.sweeps_dir else metadata.version("dragon-exp"))
        return 0
    if options.shell_completion:
        return completion.run(options.shell_completion)
    if options.info:
        return _info(options)
    if options.multirun:
        from dragon_exp.cli import multirun

        return multirun.run(options)
    if options.jobs:
        raise UsageError("--jobs applies only to a sweep. Add -m, or remove it.")
    config = config_of(options)
    if options.cfg:
        print(to_yaml(config), end="")
        return 0
    result = launch(config)
    launcher = find_launcher()
    if launcher is None or launcher.rank == 0:
        _print_summary(result, options, config, launcher)
    return result.exit_code


def _info(options: argparse.Namespace) -> int:
    if "=" in options.info:  # an override that follows the flag
        options.overrides, options.info = [*options.overrides, options.info], "all"
    if options.info not in TOPICS:
        raise UsageError(f"--info has no topic {options.info}. The topics: {', '.join(TOPICS)}.")
    if options.multirun or options.cfg or options.jobs:
        raise UsageError("--info describes one job's config. Remove -m, --jobs and --cfg.")
    print_info(options.info, options.overrides, sources_of(options))
    return 0


def _print_summary(
    result: Result, options: argparse.Namespace, config: Config, launcher: Launcher | None
) -> None:
    folder, last, best = RunFolder(result.dir), result.last, result.best
    for sample in read_rows(folder.samples_file):
        if sample["step"] == result.step:
            lines = (sample["prompt"] + sample["text"]).strip("\n").split("\n")
            log.info("\n  | ".join(["\nSample:", *lines]))
    log.info(f"\n{result.status.capitalize()} at step {result.step} ({result.stop_reason}).")
    if best:
        first = next(row["val/loss"] for row in read_rows(folder.metrics_file) if "val/loss" in row)
        log.info(
            f"Validation loss: {first:.4f} at the start, {last['val/loss']:.4f} last, "
            f"{best['val/loss']:.4f} best (step {best['step']})."
        )
        if first < best["val/loss"]:
            log.warning("No validation was as good as the first. Try a lower optimizer.lr.")
    path = display_path(result.dir)
    flags = code_flags(options, result.dir)
    commands = [resume_arguments(options, path)] if result.status == "stopped" else []
    if config.data.seq_len is not None:  # the data is text
        commands.append(["generate", path, "--prompt", "The ", "--tokens", "300", *flags])
    commands.append(["eval", path, *flags])
    commands.append(["export", path, "--out", f"{path}/model.safetensors"])
    if launcher and result.status == "stopped":
        log.info(f"To continue on these ranks, start the first command below with {launcher.name}.")
    print_next(commands)
