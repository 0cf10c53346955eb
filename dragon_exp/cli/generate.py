"""`generate RUN --prompt TEXT --tokens N`"""

import argparse
import sys
from itertools import chain
from typing import Any

from dragon_exp.cli.options import Parser, add_run, command_parser
from dragon_exp.inference.limits import check_generation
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
    add("--samples", type=int, default=1, metavar="N", help="write N texts at once (default: 1)")
    add(
        "--window",
        type=int,
        metavar="N",
        help="see at most N tokens back (default: all for a Dragon, data.seq_len otherwise)",
    )
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    check_generation(options.prompt, options.tokens, options.samples, options.window)
    stored = find_stored(options.run)
    from dragon_exp.inference.trained import open_trained
    from dragon_exp.tasks.lm.generation import Sampling

    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    trained = open_trained(stored, options.device, options.trust_code)
    pieces = trained.stream(
        options.prompt, options.tokens, sampling, options.window, options.samples
    )
    streams = options.samples == 1 and not options.json
    written = []
    for row in chain([[options.prompt] * options.samples], pieces):
        written.append(row)
        if streams:
            _print(row[0])
    completions = ["".join(sample[1:]) for sample in zip(*written, strict=True)]
    return {
        "prompt": options.prompt,
        "tokens": options.tokens,
        "text": options.prompt + completions[0],
        "completions": completions,
    }


def show(report: dict[str, Any]) -> None:
    if len(report["completions"]) > 1:  # `run` has already streamed a single sample
        _print("\n---\n".join(report["prompt"] + text for text in report["completions"]))
    print()


def _print(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
