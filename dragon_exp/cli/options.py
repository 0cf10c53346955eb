"""Options that several commands share."""

import argparse
from typing import TYPE_CHECKING, NoReturn

from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError

if TYPE_CHECKING:
    from dragon_exp.config.compose import Sources
    from dragon_exp.config.schema import Config

PROGRAM = "python -m dragon_exp"
COMMANDS = {
    "prepare": "Tokenize and cache the data, ahead of a cluster job.",
    "plan": "Show sizes, memory, layout and schedule, without training.",
    "eval": "Measure a trained model's loss, or its scores on benchmarks.",
    "generate": "Continue a prompt with a trained model.",
    "export": "Write a trained model as one file, or for transformers or ONNX.",
    "merge": "Average trained models, or join Dragons' heads.",
    "inspect": "Show a Dragon's sparsity, neurons, synapses and graph.",
    "list": "List runs, newest first.",
    "compare": "Put runs side by side.",
    "bundle": "Train stages in order, each from the weights of an earlier one.",
    "sync": "Send W&B the rows that it lacks.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def _path(text: str) -> str:
    try:
        user_path(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
    return text


def command_parser(name: str) -> Parser:
    parser = Parser(f"{PROGRAM} {name}", description=COMMANDS[name], allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    return parser


def add_config(parser: Parser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a group's choice, or a key's value")
    add(
        "--config-path",
        "-cp",
        type=_path,
        metavar="DIR",
        help="start from this folder's config, as a run's",
    )
    add(
        "--config-name",
        "-cn",
        type=_path,
        metavar="NAME",
        default="config",
        help="that config's name, a file, or a ready sweep",
    )
    add_config_dir(parser)


def add_config_dir(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--config-dir",
        "-cd",
        type=_path,
        metavar="DIR",
        help="a folder with your own groups and modules",
    )
    add("--trust-code", action="store_true", help="allow a stored config's classes and ${...}")


def add_run(parser: Parser, device: bool = True) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, a checkpoint or an export")
    if device:
        parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    add_config_dir(parser)


def sources_of(options: argparse.Namespace) -> "Sources":
    from dragon_exp.config.compose import Sources
    from dragon_exp.launch.stored_config import with_stored_config

    names = ("config_dir", "config_path", "config_name")
    sources = Sources(**{name: getattr(options, name) for name in names if name in options})
    return with_stored_config(sources, options.overrides, options.trust_code)


def config_of(options: argparse.Namespace) -> "Config":
    from dragon_exp.launch.check_config import check_config
    from dragon_exp.launch.compose_config import compose_config

    return check_config(compose_config(options.overrides, sources_of(options), options.trust_code))
