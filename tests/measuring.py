"""What plans are held to: a real step under the profiler, and models that are hard to trace."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn

from dragon_exp.checkpoint.snapshot import take_snapshot

SIZES = {"float": 4, "double": 8, "c10::BFloat16": 2}


class SecondStep(Callback):
    """Each rank writes how far its tensors rose in the step, and the bytes that it gave gloo."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            self.profile = torch.profiler.profile(profile_memory=True, record_shapes=True)
            self.profile.start()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step != 2:
            return
        self.profile.stop()
        held, rise, given = 0, 0, Counter()
        events = self.profile.profiler.kineto_results.events()
        for event in sorted(events, key=lambda event: event.start_ns()):
            if event.name() == "[memory]":
                held += event.nbytes()
                rise = max(rise, held)
            elif event.name().startswith(("gloo:", "c10d::_")) and event.shapes():
                tensors = zip(event.shapes(), event.dtypes(), strict=True)
                sizes = [math.prod(shape) * SIZES.get(dtype, 0) for shape, dtype in tensors]
                given[event.name()] += max(sizes)
        file = Path(trainer.default_root_dir, f"measured-{trainer.global_rank}.json")
        file.write_text(json.dumps({"rise": rise, "given": given}))


class Snapshot(Callback):
    """Each rank writes how far its memory rose while it made a full checkpoint's copy."""

    def on_train_batch_end(self, trainer, *_):
        Path("/proc/self/clear_refs").write_text("5")  # Linux starts the peak anew
        before = _peak_bytes()
        take_snapshot(trainer.strategy, sharded=False)
        file = Path(trainer.default_root_dir, f"snapshot-{trainer.global_rank}.json")
        file.write_text(json.dumps(_peak_bytes() - before))


def _peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class ReadsValuesAsItIsBuilt(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        rate = torch.linspace(0, 0.2, 3)[1].item()
        self.embed, self.head = nn.Embedding(vocab_size, 32), nn.Linear(32, vocab_size)
        self.head.weight = self.embed.weight
        self.drop = nn.Dropout(rate)

    def forward(self, tokens):
        return self.head(self.drop(self.embed(tokens)))


class Branches(nn.Embedding):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, vocab_size)

    def forward(self, tokens):
        return super().forward(tokens - 1 if tokens.min() > 0 else tokens)
