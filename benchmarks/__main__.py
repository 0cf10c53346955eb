"""Time dragon_exp beside a baseline, and print the table of docs/performance.md.

python -m benchmarks [--peer BDH_CHECKOUT] [--nanogpt CHECKOUT] [--only WORK ...] [--set KEY=VALUE]
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import nn

from benchmarks import timing
from benchmarks.baselines import Plain, authors, nanogpt
from benchmarks.workloads import LAYERS, LAYOUTS, LENGTHS, ON_BYTES, PAPER, TRAINING, Workload

GPU_WORK = ["paper", "lean", "long", "lengths", "small", "small-100", "generate", "positions"]
GPU_WORK += ["rows", "wide-512", "wide-1024", "vocabulary", "gpt", "gpt-free", "gpt-short", *LAYERS]
CPU_WORK = ["cpu", "cpu-wide"]


def cell(measured: timing.Timing) -> str:
    memory = "" if measured.gib is None else f", {measured.gib:.1f} GiB"
    return f"{measured.seconds * 1e3:.4g} ms{memory}"


def row(name: str, ours: timing.Timing, theirs: timing.Timing | None = None) -> str:
    beside = f"{cell(theirs)} | {theirs.seconds / ours.seconds:.2f}×" if theirs else " | "
    around = f"{ours.seconds / ours.bare_seconds - 1:+.1%}" if ours.bare_seconds else ""
    rate = timing.product_rate("cpu" if ours.gib is None else "cuda")
    floor = f"{ours.flops / rate / ours.seconds:.0%}" if ours.flops else ""
    return f"| {name} | {cell(ours)} | {beside} | {floor} | {around} |"


def rows(
    names: list[str], build: Callable[[Workload], nn.Module], overrides: list[str]
) -> Iterator[str]:
    baseline = cache(lambda work: timing.time_baseline(build, work))
    for name in names:
        if name == "vocabulary":
            both = (timing.time_trainer(work, overrides) for work in (TRAINING[name], ON_BYTES))
            yield row("vocabulary, beside ours on bytes", *both)
        elif work := TRAINING.get(name):
            plain = replace(work, lean=False, log_every=10, options=())
            theirs = baseline(PAPER if name in LAYERS else plain)
            yield row(name, timing.time_trainer(work, overrides), theirs)
        elif name == "lengths":
            for work in LENGTHS:
                label = f"long, {work.batch_size} × {work.seq_len:,} tokens"
                yield row(label, timing.time_trainer(work, overrides))
        elif name == "generate":
            ours = timing.time_generation(_to_the_end(timing.our_generation(PAPER)), "cuda")
            theirs = timing.time_generation(build(PAPER).cuda().eval().generate, "cuda")
            yield row("generate, a token", ours, theirs)
        elif name == "rows":
            ours = timing.time_generation(_to_the_end(timing.our_generation(PAPER)), "cuda", 32)
            yield row("generate, a token in each of 32 rows", ours)
        else:
            for position in (2048, 100_000):
                yield row(f"a token at {position:,}", timing.time_token_at(PAPER, position))


def layout_rows(overrides: list[str]) -> Iterator[str]:
    yield f"| Layout, one rank | Captured | A step | Times `single`'s |\n{'|---' * 4}|"
    timings = []
    for work in LAYOUTS:
        timings.append(timing.time_trainer(work, overrides))
        ratio = timings[-1].seconds / timings[0].seconds
        captured = "yes" if timings[-1].bare_seconds else "no"
        yield f"| {work.layout} | {captured} | {cell(timings[-1])} | {ratio:.2f} |"


def _to_the_end(write: Callable[..., Iterator[torch.Tensor]]) -> Callable[..., object]:
    return lambda *arguments: list(write(*arguments))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.partition("\n")[0])
    parser.add_argument("--peer", type=Path, help="a checkout of github.com/pathwaycom/bdh")
    parser.add_argument("--nanogpt", type=Path, help="a checkout of github.com/karpathy/nanoGPT")
    choices = [*GPU_WORK, "layouts", *CPU_WORK]
    parser.add_argument("--only", nargs="+", choices=choices, help="the work to time")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")
    options, has_gpu = parser.parse_args(), torch.cuda.is_available()
    names = options.only or ([*GPU_WORK, "layouts"] if has_gpu else CPU_WORK)
    if {*names} - {*CPU_WORK} and not has_gpu:
        parser.error("only the cpu work runs without a GPU")
    for checkout, file in ((options.peer, "bdh.py"), (options.nanogpt, "model.py")):
        if checkout and not (checkout / file).is_file():
            parser.error(f"{checkout} has no {file}")
    hardware = torch.cuda.get_device_name() if has_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}\n")
    if "layouts" in names:
        print(*layout_rows(options.set), "", sep="\n", flush=True)
    if not (names := [name for name in names if name != "layouts"]):
        return
    dragon = authors(options.peer) if options.peer else Plain
    gpt = nanogpt(options.nanogpt) if options.nanogpt else Plain
    beside = "The peer" if options.peer or options.nanogpt else "A plain loop"
    print(f"| Work | dragon_exp | {beside} | Speed-up | Floor | Over a replay |\n{'|---' * 6}|")
    for line in rows(names, lambda work: (gpt if work.is_gpt else dragon)(work), options.set):
        print(line, flush=True)


if __name__ == "__main__":
    main()
