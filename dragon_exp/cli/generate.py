"""`generate RUN --prompt TEXT --tokens N`"""

import argparse
import sys
from itertools import chain
from typing import Any

from dragon_exp.cli.options import Parser, add_run, command_parser
from dragon_exp.runs.console import printable
from dragon_exp.runs.stored import find_stored


def parser() -> Parser:
    parser = command_parser("generate")
    add_run(parser)
    add = parser.add_argument
    add("--prompt", default="\n", metavar="TEXT", help="the text to continue (default: a newline)")
    add("--tokens", type=int, default=200, metavar="N", help="how many to write (default: 200)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=int, default=0, help="the same seed writes the same text (default: 0)")
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    stored = find_stored(options.run)
    from dragon_exp.runtime.generation import Sampling
    from dragon_exp.workflows.trained import open_trained

    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    trained = open_trained(stored, options.device, options.trust_code)
    pieces = trained.stream(options.prompt, options.tokens, sampling)
    text = ""
    for piece in chain([options.prompt], pieces):
        text += piece
        if not options.json:
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    completion = text.removeprefix(options.prompt)
    return {
        "prompt": options.prompt,
        "completion": completion,
        "text": text,
        "tokens": options.tokens,
    }


def show(report: dict[str, Any]) -> None:
    print()  # the text was printed as it came
