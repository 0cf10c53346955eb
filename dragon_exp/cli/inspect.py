"""`inspect RUN [--data PATH] [--word W] [--html FILE]`"""

import argparse
from typing import Any

from dragon_exp.cli.options import Parser, add_run, command_parser
from dragon_exp.cli.output import display_path, write_output
from dragon_exp.compare.text_table import one_line, rows_as_text
from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError, require_unicode
from dragon_exp.runs.stored import find_stored

# Each neuron on the page, and each candidate for a word, keeps a value for every token.
MOST_TOKENS = 2**18
MOST_WORDS = 4
MOST_NEURONS = 256


def parser() -> Parser:
    parser = command_parser("inspect")
    add_run(parser)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a key of data, such as data.text_field")
    add("--data", metavar="PATH", help="files to read in place of the run's validation set")
    add("--max-tokens", type=int, default=2**14, metavar="N", help="to read (default: 16384)")
    add("--html", metavar="FILE", help="write the page")
    add("--word", action="append", default=[], metavar="W", help="find what responds to a word")
    add("--neurons", type=int, default=12, metavar="N", help="how many to show (default: 12)")
    add(
        "--neuron",
        action="append",
        default=[],
        type=_neuron,
        metavar="LAYER:INDEX",
        help="also show this one; both count from 0",
    )
    return parser


def _neuron(text: str) -> tuple[int, int]:
    layer, _, index = text.partition(":")
    if not (layer.isdecimal() and index.isdecimal()):
        raise argparse.ArgumentTypeError("must be a layer and an index, such as 1:250")
    return int(layer), int(index)


def run(options: argparse.Namespace) -> dict[str, Any]:
    _check(options)
    stored = find_stored(options.run)
    from dragon_exp.inference.inspection.report import Wanted, inspect_stored

    wanted = Wanted(options.word, options.neurons, options.neuron)
    reading = options.data, options.max_tokens, options.overrides
    report = inspect_stored(stored, wanted, *reading, options.device, options.trust_code)
    if options.html is not None:
        from dragon_exp.inference.inspection.page import as_html  # imports matplotlib

        page = as_html(report | {"path": display_path(stored.path)})
        write_output(options.html, page.encode(errors="replace"))
    return report | {"html": options.html}


def _check(options: argparse.Namespace) -> None:
    for flag, value, least, most in (
        ("--max-tokens", options.max_tokens, 2, MOST_TOKENS),
        ("--neurons", options.neurons, 0, MOST_NEURONS),
        ("The number of --neuron flags", len(options.neuron), 0, MOST_NEURONS),
        ("The number of --word flags", len(options.word), 0, MOST_WORDS),
    ):
        if not least <= value <= most:
            raise UsageError(f"{flag} must be from {least} to {most:,}.")
    for word in options.word:
        require_unicode(word, "--word")
        if not word.strip():
            raise UsageError("--word is empty. Give a word of the text.")
    if options.html is not None and user_path(options.html, "--html").is_dir():
        raise UsageError(f"--html {options.html} is a folder. Name a file.")


def show(report: dict[str, Any]) -> None:
    print(f"{report['path']}\nStep {report['step']}, {report['tokens']:,} tokens\n")
    shares = {"x active": "x", "g active": "g", "silent neurons": "silent"}
    layers = [
        {"layer": layer["layer"]} | {name: f"{layer[key]:.1%}" for name, key in shares.items()}
        for layer in report["layers"]
    ]
    graphs = [
        {
            "graph": name,
            "edges": f"{report['graph'][name]['edges']:,}",
            "largest degree": f"{report['graph'][name]['largest_degree']:,}",
            "modularity": f"{report['graph'][name]['modularity']:.3f}",
        }
        for name in ("trained", "untrained")
    ]
    print(rows_as_text(layers), rows_as_text(graphs, left=["graph"]), sep="\n\n")
    for word in report["words"]:
        print(f"\n{one_line(word['word'])}: {word['count']:,} times")
        for each in word["neurons"][:3]:
            print(
                f"  neuron {each['layer']}:{each['index']}, correlation {each['correlation']:.2f}"
            )
        for each in word["synapses"][:3]:
            ends = f"{each['layer'] - 1}:{each['from']} -> {each['layer']}:{each['to']}"
            print(f"  synapse {ends}, correlation {each['correlation']:.2f}")
    for note in report["notes"]:
        print(f"\n{note}")
    if report["html"] is None:
        print("\nAdd --html FILE for the passages and the pictures.")
