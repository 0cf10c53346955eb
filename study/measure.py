"""Measure what a run does not log, and write it to measured.json in the run's folder.

python -m study.measure SWEEP
"""

import argparse
import contextlib
import io
import json
import time
from pathlib import Path
from typing import Any

import torch

import dragon_exp
from dragon_exp.cli import main as command
from dragon_exp.runs.folder import RunFolder

FILE = "measured.json"
WINDOWS = 8  # the longest text, in training rows


def by_position(run: Path) -> list[float]:
    """The loss in each of the first windows of a long row."""
    flags = ["--by-position", "--windows", str(WINDOWS), "--json", "--trust-code"]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if command(["eval", str(run), *flags]):
            raise SystemExit(f"Cannot evaluate {run}.")
    return [window["loss"] for window in json.loads(out.getvalue())["by_position"]]


def held_out_text(trained: Any, length: int) -> str:
    """`length` bytes from the start of the validation file. Only ASCII is kept."""
    with Path(trained.config.data.val_path).open(encoding="utf-8") as file:
        text = "\n\n".join(json.loads(line)["text"] for line in file)
    return text.encode("ascii", "ignore")[:length].decode()


def sparsity(trained: Any, rows: int = 8) -> dict[str, float]:
    """The shares of x and of g that are not zero."""
    length = trained.config.data.seq_len
    text, x, g = held_out_text(trained, rows * length), 0.0, 0.0
    for start in range(0, len(text), length):
        found = trained.activations(text[start : start + length])
        x, g = x + found.x.count_nonzero().item(), g + found.g.count_nonzero().item()
    count = len(text) * trained.config.model.n_layer * trained.config.model.n_neurons
    return {"x": x / count, "g": g / count}


def generation(trained: Any, context: int, tokens: int) -> dict[str, float | None]:
    """A token's time after `context` tokens, without the prompt's, and the peak on a GPU."""
    prompt, on_gpu = held_out_text(trained, context), torch.cuda.is_available()

    def seconds(count: int) -> float:
        start = time.perf_counter()
        trained.generate(prompt, count, ignore_eos=True, window=context + 2 * tokens)
        return time.perf_counter() - start

    seconds(2 * tokens)  # compiles
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    long, short = (min(seconds(count) for _ in range(2)) for count in (2 * tokens, tokens))
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
    return {"context": context, "ms": (long - short) / tokens * 1e3, "peak_mb": peak}


def measure(run: Path) -> dict[str, Any]:
    trained = dragon_exp.load(run, device="auto", trust_code=True)
    length = trained.config.data.seq_len or 0
    return {
        "by_position": by_position(run),
        "sparsity": sparsity(trained) if isinstance(trained.model, dragon_exp.Dragon) else None,
        "generation": [generation(trained, n * length, length // 8) for n in (1, WINDOWS)],
    }


def measure_all(sweep: Path) -> None:
    """Each finished run of seed 0 that has not been measured."""
    for file in sorted(sweep.rglob("summary.json")):
        run = file.parent
        is_due = json.loads(file.read_text())["status"] == "finished" and not (run / FILE).exists()
        if is_due and RunFolder(run).config().seed == 0:
            (run / FILE).write_text(json.dumps(measure(run)))
            print(f"Measured {run}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m study.measure", description=__doc__.split("\n")[0])
    parser.add_argument("sweep", type=Path, help="the folder of the reported runs")
    measure_all(parser.parse_args().sweep)
