"""`python -m dragon_exp [overrides]`"""

import argparse
import shlex
import textwrap
from pathlib import Path

from dragon_exp.cli.options import COMMANDS, PROGRAM, Parser, add_config, config_of
from dragon_exp.config.compose import group_choices
from dragon_exp.config.model import TextConfig
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder, to_yaml
from dragon_exp.runs.job import Result
from dragon_exp.runs.rows import read_rows
from dragon_exp.workflows.cluster import find_launcher
from dragon_exp.workflows.launch import launch

EXAMPLES = [
    "",
    "data.path=my_texts/ trainer.max_steps=2000 run.name=first",
    "model=gpt_tiny optimizer=muon optimizer.lr=3e-3",
    "parallel=fsdp",
    "run.init_from=outputs/first +groups.embed.freeze_until=100",
    "generate outputs/latest --prompt 'def '",
]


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
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config, and do not train")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # it always is
    return parser


def run(options: argparse.Namespace) -> int:
    config = config_of(options)
    if options.cfg:
        print(to_yaml(config), end="")
        return 0
    result = launch(config)
    launcher = find_launcher()
    if launcher is None or launcher.rank == 0:
        _close(result, options, isinstance(config.data, TextConfig))
    return result.exit_code


def _close(result: Result, options: argparse.Namespace, is_text: bool) -> None:
    folder, last, best = RunFolder(result.dir), result.last, result.best
    for sample in read_rows(folder.samples_file):
        if sample["step"] == result.step:
            lines = (sample["prompt"] + sample["text"]).strip("\n").split("\n")
            log.info("\n  | ".join(["\nSample:", *lines]))
    log.info(f"\n{result.status.capitalize()} at step {result.step} ({result.stop_reason}).")
    if best:
        first = read_rows(folder.metrics_file)[0].get("val/loss", float("nan"))
        log.info(
            f"Validation loss: {first:.4f} at the start, {last['val/loss']:.4f} last, "
            f"{best['val/loss']:.4f} best (step {best['step']})."
        )
    here = Path.cwd()
    path = (
        f"./{result.dir.relative_to(here)}" if result.dir.is_relative_to(here) else str(result.dir)
    )
    commands = [
        *([_continuation(options, path)] if result.status == "stopped" else []),
        *([["generate", path, "--prompt", "The ", "--tokens", "300"]] if is_text else []),
        ["eval", path],
        ["export", path, "--out", f"{path}/model.safetensors"],
    ]
    log.info("Next:\n" + "\n".join(f"  {PROGRAM} {shlex.join(command)}" for command in commands))


def _continuation(options: argparse.Namespace, path: str) -> list[str]:
    flags = ["--trust-code"] if options.trust_code else []
    for name, default in (("config_dir", None), ("config_path", None), ("config_name", "config")):
        if getattr(options, name) != default:
            flags += [f"--{name.replace('_', '-')}", getattr(options, name)]
    spent = ("trainer.stop_at=", "run.mode=", "run.dir=")
    kept = [
        override for override in options.overrides if not override.lstrip("+").startswith(spent)
    ]
    return [*flags, *kept, f"run.dir={path}"]
