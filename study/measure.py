"""Measure a sweep's finished runs, and add a line for each to results/final, speed or recall.jsonl.

python -m study.measure {final,speed,recall} SWEEP
"""

import argparse
import contextlib
import io
import json
import statistics
import time
from collections.abc import Callable
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch

import dragon_exp
from dragon_exp.cli import main as command
from dragon_exp.hardware.memory import MemoryMeter, release_memory
from dragon_exp.inference.limits import Request
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.rows import read_rows
from dragon_exp.tasks.lm.generation import CHUNK, Sampling
from study.families import FAMILIES, FOLDER, SIZES, TRANSFORMERS, append, read

WINDOWS = 8  # the longest text, in training rows
CHUNKS = 32  # of generated tokens to time. Without a CUDA graph, a chunk is one token
Record = dict[str, Any]


def by_position(run: Path) -> list[float]:
    """The loss in each of the first windows of a long row."""
    flags = ["--by-position", "--windows", str(WINDOWS), "--json", "--trust-code"]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if command(["eval", str(run), *flags]):
            raise SystemExit(f"Cannot evaluate {run}.")
    return [window["loss"] for window in json.loads(out.getvalue())["by_position"]]


def held_out_text(trained: Any, length: int) -> str:
    """`length` bytes from the start of the validation file. Only ASCII is kept."""
    text = "\n\n".join(each["text"] for each in read(Path(trained.config.data.val_path)))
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


def token_ms(trained: Any, prompt: str) -> float:
    """The median time of a token in `CHUNKS` chunks, after the chunk that reads the prompt."""
    most = (CHUNKS + 1) * CHUNK
    request = Request(most, window=len(prompt) + most, ignore_eos=True)
    with contextlib.closing(trained.generator(request, Sampling()).stream(prompt)) as stream:
        times = ((sample.tokens, time.perf_counter()) for (sample,) in stream if sample.tokens)
        gaps = pairwise(islice(times, CHUNKS + 1))
        return 1e3 * statistics.median((end - start) / (b - a) for (a, start), (b, end) in gaps)


def generation(trained: Any, context: int) -> dict[str, float | None]:
    """A token's time after `context` tokens, and the most that this adds to a GPU's tensors."""
    prompt = held_out_text(trained, context)
    token_ms(trained, prompt)  # compiles
    if not torch.cuda.is_available():
        return {"context": context, "ms": token_ms(trained, prompt), "peak_mb": None}
    meter, idle = MemoryMeter(torch.device("cuda")), release_memory("cuda").allocated_mb
    with meter.measuring():
        ms = token_ms(trained, prompt)
    return {"context": context, "ms": ms, "peak_mb": meter.peak - idle}


def flops_per_token(config: Any, parameters: int) -> int:
    if counted := config.model.flops_per_token(256, config.data.seq_len):
        return counted
    # The Llama's are counted as the GPT's are: every matrix but the embedding, and attention.
    sizes = config.model.arguments
    attention = sizes["n_layer"] * config.data.seq_len * sizes["n_embd"]
    return 6 * (parameters - 256 * sizes["n_embd"] + attention)


def final(run: RunFolder) -> Record:
    config: Any = run.config()
    parameters, last = run.spec()["model"]["parameters"], run.summary()["last"]
    record = {"loss": last["val/loss"], "parameters": parameters, "tokens": last["train/tokens"]}
    record["flops"] = flops_per_token(config, parameters) * record["tokens"]
    if config.seed == 0:
        record["by_position"] = by_position(run.path)
        if config.run.tags[0] not in TRANSFORMERS:
            record["sparsity"] = sparsity(dragon_exp.load(run.path, device="auto"))
    return record


def speed(run: RunFolder) -> Record:
    trained = dragon_exp.load(run.path, device="auto", trust_code=True)
    length, rows = trained.config.data.seq_len or 0, read_rows(run.metrics_file)
    rates = [row["perf/tokens_per_second"] for row in rows if "perf/tokens_per_second" in row]
    return {
        "device": run.spec()["layout"]["device"],
        "tokens_per_second": statistics.median(rates),  # the median leaves compiling out
        "generation": [generation(trained, n * length) for n in (1, WINDOWS)],
    }


def recall(run: RunFolder) -> Record:
    return {"accuracy": run.summary()["last"]["val/accuracy"]}


# Each sweep's measure, and what tells apart its runs of one preset.
SWEEPS: dict[str, tuple[Callable[[RunFolder], Record], Callable[[Any], Record]]] = {
    "final": (
        final,
        lambda config: {"corpus": Path(config.data.path).parent.name, "seed": config.seed},
    ),
    "speed": (speed, lambda _: {}),
    "recall": (
        recall,
        lambda config: {"pairs": config.data.pairs, "distance": config.data.distance},
    ),
}


def measure_all(kind: str, sweep: Path, results: Path = FOLDER / "results") -> None:
    """Runs that the file already has are left out."""
    (measure, identify), file = SWEEPS[kind], results / f"{kind}.jsonl"
    runs = [RunFolder(summary.parent) for summary in sorted(sweep.rglob("summary.json"))]
    if not (finished := [run for run in runs if run.summary()["status"] == "finished"]):
        raise SystemExit(f"{sweep} has no finished run. Give the folder of the sweep {kind}.yaml.")
    for run in finished:
        config, parameters = run.config(), run.spec()["model"]["parameters"]
        if not set(config.run.tags[:1]) & set(FAMILIES):
            raise SystemExit(f"{run.path} is no run of the study. Give a sweep of its presets.")
        size = min(SIZES, key=lambda name: abs(SIZES[name] - parameters))
        name = {"preset": f"{config.run.tags[0]}_{size}"} | identify(config)
        if not any(name.items() <= record.items() for record in read(file)):
            append(file, name | measure(run))
            print(f"Measured {run.path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m study.measure", description=__doc__.split("\n")[0])
    parser.add_argument("kind", choices=SWEEPS)
    parser.add_argument("sweep", type=Path, help="the folder of that sweep's runs")
    options = parser.parse_args()
    measure_all(options.kind, options.sweep)
