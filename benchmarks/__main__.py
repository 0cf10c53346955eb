"""Time dragon_exp beside a baseline, and print the table of docs/performance.md.

python -m benchmarks [--peer BDH_CHECKOUT] [--only WORK ...] [--set KEY=VALUE ...]
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import nn

from benchmarks import timing
from benchmarks.baselines import Plain, authors
from benchmarks.workloads import LAYERS, LAYOUTS, LENGTHS, PAPER, TRAINING, Workload

GPU_WORK = ["paper", "lean", "long", "lengths", "small", "small-100", "generate", "positions"]
GPU_WORK += LAYERS


def cell(measured: timing.Timing) -> str:
    memory = "" if measured.gib is None else f", {measured.gib:.1f} GiB"
    return f"{measured.seconds * 1e3:.4g} ms{memory}"


def row(name: str, ours: timing.Timing, theirs: timing.Timing | None = None) -> str:
    beside = f"{cell(theirs)} | {theirs.seconds / ours.seconds:.2f}×" if theirs else " | "
    around = f"{ours.seconds / ours.bare_seconds - 1:+.1%}" if ours.bare_seconds else ""
    return f"| {name} | {cell(ours)} | {beside} | {around} |"


def rows(
    names: list[str], build: Callable[[Workload], nn.Module], overrides: list[str]
) -> Iterator[str]:
    baseline = cache(lambda work: timing.time_baseline(build, work))
    for name in names:
        if work := TRAINING.get(name):
            # First, since a run on the CPU changes how this process's heap is kept.
            theirs = baseline(PAPER if name in LAYERS else replace(work, lean=False, log_every=10))
            yield row(name, timing.time_trainer(work, overrides), theirs)
        elif name == "lengths":
            for work in LENGTHS:
                label = f"long, {work.batch_size} × {work.seq_len:,} tokens"
                yield row(label, timing.time_trainer(work, overrides))
        elif name == "generate":
            ours = timing.time_generation(_to_the_end(timing.our_generation(PAPER)), "cuda")
            theirs = timing.time_generation(build(PAPER).cuda().eval().generate, "cuda")
            yield row("generate, a token", ours, theirs)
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
    choices = [*GPU_WORK, "layouts", "cpu"]
    parser.add_argument("--only", nargs="+", choices=choices, help="the work to time")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")
    options, has_gpu = parser.parse_args(), torch.cuda.is_available()
    names = options.only or ([*GPU_WORK, "layouts"] if has_gpu else ["cpu"])
    if names != ["cpu"] and not has_gpu:
        parser.error("only the cpu work runs without a GPU")
    if options.peer and not (options.peer / "bdh.py").is_file():
        parser.error(f"{options.peer} has no bdh.py")
    hardware = torch.cuda.get_device_name() if has_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}\n")
    if "layouts" in names:
        print(*layout_rows(options.set), "", sep="\n", flush=True)
    if not (names := [name for name in names if name != "layouts"]):
        return
    beside = "The authors' code" if options.peer else "A plain loop"
    print(f"| Work | dragon_exp | {beside} | Speed-up | Over a bare replay |\n{'|---' * 5}|")
    for line in rows(names, authors(options.peer) if options.peer else Plain, options.set):
        print(line, flush=True)


if __name__ == "__main__":
    main()
