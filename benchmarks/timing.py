"""Warm, synchronized medians."""

import contextlib
import gc
import io
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from lightning.pytorch import Callback
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import nn

import dragon_exp
from benchmarks.workloads import Workload
from dragon_exp.hardware.devices import wait_for
from dragon_exp.hardware.heap import keep_freed_memory
from dragon_exp.kernels.products import matmul
from dragon_exp.models.dragon.model import Dragon
from dragon_exp.step import compiling
from dragon_exp.tasks.lm.generation import Sampling, generate


class Timing(NamedTuple):
    seconds: float  # a step, or a token
    gib: float | None = None  # the most in tensors on the GPU
    bare_seconds: float | None = None  # a replay of the captured step, with no Trainer around it
    flops: float | None = None  # in the products that a step needs


def _now(device: str) -> float:
    wait_for(torch.device(device))
    return time.perf_counter()


def _median_gap(marks: list[float]) -> float:
    return statistics.median(b - a for a, b in pairwise(marks))


def _per_step(step: Callable[[], object], work: Workload) -> float:
    marks = []
    for _ in range(work.windows + 1):
        for _ in range(work.window):
            step()
        marks.append(_now(work.device))
    return _median_gap(marks) / work.window


@contextlib.contextmanager
def _memory(device: str) -> Iterator[Callable[[], float | None]]:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    yield lambda: _gib(device)


def _gib(device: str) -> float | None:
    return torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else None


def _autocast(device: str) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


class Stopwatch(Callback):
    """Times whole windows of the real loop: data, logging and callbacks are all inside.

    It leaves its result in the run's folder, since a rank is a process of its own.
    """

    def __init__(self, work: dict[str, Any]) -> None:
        self.work, self.marks = Workload(**work), list[float]()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # With a batch hook, the host would wait for the device in each step. This watches the
        # loop as it runs without users' callbacks.
        start_row, module._has_callbacks = module.start_row, False

        def end_step() -> None:
            start_row()
            if module.step in self.work.marked_steps:
                self.marks.append(_now(self.work.device))

        module.start_row = end_step

    def on_train_end(self, trainer: Any, module: Any) -> None:
        bare = _per_step(module.program.replay, self.work) if module.program else None
        work = self.work
        flops = module.config.model.flops_per_token(work.vocab_size, work.seq_len)
        flops = flops and flops * work.batch_size * work.seq_len
        timing = Timing(_median_gap(self.marks) / work.window, _gib(work.device), bare, flops)
        Path(trainer.default_root_dir, "timing.json").write_text(json.dumps(timing))


@cache
def product_rate(device: str) -> float:
    """FLOP/s of one large product: in bf16 on a GPU, and in fp32 on a CPU."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (1024, torch.float32)
    a, marks = torch.randn(1, size, size, dtype=dtype, device=device), []
    for _ in range(8):
        for _ in range(20):
            matmul(a, a)
        marks.append(_now(device))
    return 20 * 2 * size**3 / _median_gap(marks)


def _random_tokens(work: Workload, folder: Path) -> list[str]:
    """The overrides for a text of tokens with Zipf's frequencies, which needs no download."""
    words = WordLevel({str(token): token for token in range(work.vocab_size)}, "0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    shares = 1 / torch.arange(1, work.vocab_size + 1)
    torch.save(shares.multinomial(2**20, replacement=True).int(), folder / "tokens.pt")
    return [f"data.path={folder}/tokens.pt", f"data.tokenizer={folder}/tokenizer.json"]


def time_trainer(work: Workload, overrides: list[str]) -> Timing:
    torch.compiler.reset()
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as data,
        _memory(work.device),
        patch.object(compiling, "LEAST_STREAM_VALUES", 1),  # as in a long run
    ):
        config = dragon_exp.compose(
            [
                *["model=gpt_tiny"] * work.is_gpt,
                *(_random_tokens(work, Path(data)) if work.vocab_size != 256 else []),
                *(f"model.{key}={value}" for key, value in work.model.items()),
                f"data.batch_size={work.batch_size}",
                f"data.seq_len={work.seq_len}",
                f"data.val_max_tokens={work.seq_len}",
                f"memory.lean={work.lean}",
                f"parallel={work.layout}",
                "parallel.devices=1",
                f"trainer.capture={work.capture}",
                f"trainer.accelerator={work.device}",
                # The last step validates and saves, so it is not timed.
                f"trainer.max_steps={work.marked_steps[-1] + 1}",
                f"trainer.log_every={work.log_every}",
                "trainer.val_every=0",
                "checkpoint.every=0",
                "callbacks=none",
                "logger.mode=offline",
                f"run.dir={folder}",
                *work.options,
                *overrides,
            ]
        )
        config.callbacks = {"clock": {"_target_": f"{__name__}.Stopwatch", "work": vars(work)}}
        # Stdout is for the tables. Ranks are processes, and can follow a redirect only to stderr.
        with contextlib.redirect_stdout(io.StringIO() if work.layout == "single" else sys.stderr):
            dragon_exp.train(config)
        return Timing(*json.loads(Path(folder, "timing.json").read_text()))


def time_baseline(build: Callable[[Workload], nn.Module], work: Workload) -> Timing:
    """As the authors' script trains, but with the batch already on the device."""
    torch.compiler.reset()
    if work.device == "cpu":  # as a run of ours does
        keep_freed_memory()
    with _memory(work.device) as gib:
        model: Any = build(work).to(work.device)
        fused = work.is_gpt or None  # as nanoGPT's is
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, fused=fused)
        if work.device == "cuda":  # on a CPU, compiling gains nothing
            model = torch.compile(model)
        shape = (2, work.batch_size, work.seq_len)
        inputs, targets = torch.randint(work.vocab_size, shape, device=work.device)

        def step() -> None:
            with _autocast(work.device):
                loss = model(inputs, targets)[1]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return Timing(_per_step(step, work), gib())


def time_generation(
    write: Callable[[torch.Tensor, int], object], device: str, rows: int = 1
) -> Timing:
    """256 tokens after a prompt of 512. Reading the prompt and capturing are inside the time."""
    prompt, marks = torch.randint(256, (rows, 512), device=device), []
    with _memory(device) as gib:
        for _ in range(4):
            with _autocast(device):
                write(prompt, 256)
            marks.append(_now(device))
        return Timing(_median_gap(marks) / 256, gib())


def our_generation(work: Workload) -> Callable[[torch.Tensor, int], Iterator[torch.Tensor]]:
    model = Dragon(256, **work.model).to(work.device).eval()
    return lambda prompt, count: generate(model, prompt, count, Sampling(), precision="bf16")


def time_token_at(work: Workload, position: int) -> Timing:
    with _memory(work.device) as gib:
        prompt = torch.randint(256, (1, position), device=work.device)
        chunks = [(len(c[0]), _now(work.device)) for c in our_generation(work)(prompt, 512)]
        return Timing(_median_gap([at for _, at in chunks]) / chunks[0][0], gib())
