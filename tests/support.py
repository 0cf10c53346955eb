"""Tiny runs, and what "the same result" means."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import dragon_exp
from dragon_exp.config.compose import resolve
from dragon_exp.config.parse import parse

ROOT = Path(__file__).resolve().parents[1]
# For a child process: the checkout, and the dependencies wherever this process found them.
PYTHONPATH = os.pathsep.join([str(ROOT), *sys.path])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
WORDS = ["dragon", "neuron", "fires", "wires", "the", "a", "slowly", "hatches", "sparse", "état"]

# Dropout is on, the clip binds, and the validation set divides among no number of ranks.
TINY = [
    "model.n_layer=4",
    "model.n_embd=16",
    "model.n_head=2",
    "model.n_neurons=64",
    "model.dropout=0.1",
    "data.seq_len=16",
    "data.batch_size=8",
    "data.val_max_tokens=165",
    "optimizer.lr=1e-2",
    "optimizer.clip_norm=0.1",
    "schedule.warmup_steps=2",
    "trainer.max_steps=12",
    "trainer.val_every=4",
    "trainer.log_every=1",
    "trainer.accelerator=cpu",
    "logger=none",
    "callbacks=none",
]
# One group thaws in mid-run, and another freezes and thaws.
FREEZING = [
    "groups.embed.freeze_until=4",
    "groups.hidden.match=re:encoder_v|blocks.[03].mlp_in",
    "groups.hidden.freeze_from=3",
    "groups.hidden.freeze_until=8",
]


def sentence(rng, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def write_corpora(folder):
    rng = random.Random(0)
    text = "".join(sentence(rng, 9) + ".\n" for _ in range(150))
    (folder / "text.txt").write_text(text, encoding="utf-8")
    pairs = [
        {"prompt": sentence(rng, 5) + "? ", "completion": sentence(rng, 3)} for _ in range(120)
    ]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def merged(*overrides):
    """Later overrides replace earlier ones, and a user's own class drops the built-in's keys."""
    by_key = {}
    for override in overrides:
        key, _, value = override.partition("=")
        if value == "custom":
            kept = ("data.batch_size", "optimizer.lr", "optimizer.clip_norm")
            by_key = {k: v for k, v in by_key.items() if k in kept or not k.startswith(f"{key}.")}
        by_key[key] = override
    return list(by_key.values())


class Run:
    def __init__(self, path):
        self.path = Path(path)

    def read(self, name):
        return json.loads((self.path / name).read_text())

    @property
    def summary(self):
        return self.read("summary.json")

    @property
    def rows(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def results(self):
        """The rows without their timings."""
        return [{k: v for k, v in row.items() if not k.startswith("perf/")} for row in self.rows]

    def series(self, key):
        return {row["step"]: row[key] for row in self.rows if key in row}

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.path / "checkpoints").glob("step-*"))

    def tensors(self, part="model", checkpoint="last"):
        from dragon_exp.checkpoint.tensors import Reader

        return Reader(self.path / "checkpoints" / checkpoint).read_all(part)


class Lab:
    def __init__(self, folder, corpora):
        self.folder, self.corpora = folder, corpora
        self.text, self.pairs = corpora / "text.txt", corpora / "pairs.jsonl"
        self._references = {}

    def overrides(self, *more, name="run"):
        where = [f"run.root={self.folder}", f"run.name={name}"]
        return merged(*TINY, f"data.path={self.pairs}", *where, *more)

    def config(self, *more):
        """The typed config, as the product's own functions take it."""
        return parse(resolve(dragon_exp.compose(self.overrides(*more))))

    def train(self, *more, name="run"):
        return Run(dragon_exp.train(dragon_exp.compose(self.overrides(*more, name=name))).dir)

    def reference(self, *more):
        """An uninterrupted run in one process, made once."""
        if more not in self._references:
            self._references[more] = self.train(*more, name=f"reference-{len(self._references)}")
        return self._references[more]

    def start(self, *more, name="run", prefix=(), env=None, **options):
        """The real command, in a process of its own."""
        command = [sys.executable, *prefix, "-m", "dragon_exp", *self.overrides(*more, name=name)]
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": PYTHONPATH} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def assert_same_result(run, reference, muon=False):
    assert [row["step"] for row in run.rows] == [row["step"] for row in reference.rows]
    for key in ("train/loss", "val/loss", "train/lr"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-4), key
    norms, expected = run.series("train/grad_norm"), reference.series("train/grad_norm")
    assert norms[1] == pytest.approx(expected[1], rel=1e-5)
    assert norms == pytest.approx(expected, rel=1e-2 if muon else 1e-3)


def assert_identical(run, reference):
    assert run.results == reference.results
    for part in ("model", "optimizer"):
        ours, theirs = run.tensors(part), reference.tensors(part)
        assert ours.keys() == theirs.keys()
        assert [name for name in ours if not ours[name].equal(theirs[name])] == []
