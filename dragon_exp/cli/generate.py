"""`generate RUN --prompt TEXT`, `--prompts FILE` or `--chat`"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dragon_exp.cli.options import Parser, add_run, command_parser
from dragon_exp.data.config import unescape
from dragon_exp.errors import UsageError
from dragon_exp.inference.limits import BATCH_SIZE, Request
from dragon_exp.runs.console import printable
from dragon_exp.runs.stored import find_stored

if TYPE_CHECKING:
    from dragon_exp.inference.generator import Given, TextGenerator


def parser() -> Parser:
    parser = command_parser("generate")
    add_run(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="the text to continue (default: a newline)")
    add("--prompts", metavar="FILE", help="a prompt on each line, or in each JSON or CSV record")
    add = parser.add_argument
    add("--chat", action="store_true", help="answer as an assistant; with no prompt, converse")
    add("--system", metavar="TEXT", help="the system message of --chat")
    add("--tokens", type=int, default=200, metavar="N", help="the most to write (default: 200)")
    add(
        "--stop",
        action="append",
        default=[],
        type=unescape,
        metavar="TEXT",
        help="end before this text; \\n and \\t are understood, and it may be repeated",
    )
    add("--ignore-eos", action="store_true", help="write on after the end of a text or a turn")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=int, default=0, help="the same seed writes the same text (default: 0)")
    add("--samples", type=int, default=1, metavar="N", help="write N texts at once (default: 1)")
    add("--batch-size", type=int, metavar="N", help=f"--prompts at once (default: {BATCH_SIZE})")
    add(
        "--window",
        type=int,
        metavar="N",
        help="see at most N tokens back (default: all for a Dragon, its own length for a "
        "pretrained model, data.seq_len otherwise)",
    )
    add(
        "--backend",
        choices=["torch", "onnx", "webgpu"],
        default="torch",
        help="run with torch (default), or with onnxruntime on the CPU or on WebGPU",
    )
    return parser


def run(options: argparse.Namespace) -> dict[str, Any]:
    request, stored = _request(options), find_stored(options.run)
    prompts: list[Any] = ["\n" if options.prompt is None else options.prompt]
    request.check_prompts(prompts)
    if options.prompts is not None:
        from dragon_exp.inference.prompt_files import read_prompts

        prompts = read_prompts(options.prompts)
    from dragon_exp.inference.backends import open_on
    from dragon_exp.tasks.lm.generation import Sampling

    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    generator = open_on(options.backend, stored, options.device, options.trust_code).generator(
        request, sampling
    )
    if _converses(options):
        return _converse(generator, options.system)
    if options.chat:
        prompts = [_as_conversation(prompt, options.system) for prompt in prompts]
    if options.prompts is None:
        return _write_one(generator, prompts[0], options.samples == 1 and not options.json)
    completions = generator.write(prompts)
    return {
        "prompts": [prompt for prompt in prompts for _ in range(options.samples)],
        "completions": [each.text for each in completions],
        "tokens": [each.tokens for each in completions],
        "endings": [each.ending for each in completions],
    }


def _converses(options: argparse.Namespace) -> bool:
    return bool(options.chat and options.prompt is None and options.prompts is None)


def _request(options: argparse.Namespace) -> Request:
    if options.system is not None and not options.chat:
        raise UsageError("--system needs --chat. Add that, or put the text in the prompt.")
    if options.batch_size is not None and options.prompts is None:
        raise UsageError("--batch-size needs --prompts. For one prompt, use --samples.")
    if options.samples != 1 and _converses(options):
        raise UsageError("A conversation has one answer a turn. Remove --samples, or add --prompt.")
    size = BATCH_SIZE if options.batch_size is None else options.batch_size
    ends = (options.stop, options.ignore_eos)
    return Request(options.tokens, options.samples, options.window, *ends, size)


def _as_conversation(prompt: "Given", system: str | None) -> "Given":
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def _write_one(generator: "TextGenerator", prompt: "Given", streams: bool) -> dict[str, Any]:
    steps, start = generator.stream(prompt), _start_of(prompt)
    if streams:
        _print(start)
    for completions in steps:
        if streams:
            _print(completions[0].take())
    return {
        "prompt": prompt,
        "tokens": completions[0].tokens,
        "text": start + completions[0].text,
        "completions": [each.text for each in completions],
        "endings": [each.ending for each in completions],
    }


def _converse(generator: "TextGenerator", system: str | None) -> dict[str, Any]:
    from dragon_exp.inference.generator import Chat

    chat = Chat(generator, system)
    for line in filter(str.strip, _typed_lines()):
        for piece in chat.stream(line):
            _print(piece)
        print(flush=True)
    return {"messages": chat.messages}


def _typed_lines() -> Iterator[str]:
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(errors="replace")
    if not sys.stdin.isatty():
        yield from (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and a history)
    print("Type a message. Ctrl-D ends the conversation.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print(file=sys.stderr)


def show(report: dict[str, Any]) -> None:
    if "messages" in report:
        return
    completions = report["completions"]
    if "prompts" in report or len(completions) > 1:  # `run` has already streamed a single sample
        prompts = report.get("prompts") or [report["prompt"]] * len(completions)
        pairs = zip(prompts, completions, strict=True)
        _print("\n---\n".join(_start_of(prompt) + text for prompt, text in pairs))
    print()


def _start_of(prompt: "Given") -> str:
    """A text is printed with its completion, and an answer by itself."""
    return prompt if isinstance(prompt, str) else ""


def _print(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
