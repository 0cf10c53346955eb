"""Decides whether `trainer.compile=auto` compiles a model's layers."""

import torch

from dragon_exp.config.layout import Layout, offloaded
from dragon_exp.config.schema import Config
from dragon_exp.kernels.executors import choose_executor

# Uncompiled, a transformer makes a dozen passes over its stream in each layer. On an H100,
# compiling saves about 0.15 ns for each value of that stream, so half a minute for these many.
LEAST_STREAM_VALUES = 2 * 10**11


def compiles_layers(config: Config, layout: Layout) -> bool:
    """Whether the run is long enough to win back the compiler's time, and can use its code."""
    if config.trainer.compile != "auto" or layout.accelerator != "cuda":
        return False
    if not config.parallel.can_capture or "activations" in offloaded(config):
        return False
    tokens = config.trainer.max_steps * config.data.batch_size * (config.data.seq_len or 0)
    is_long = tokens // layout.data * config.model.compilable_width() >= LEAST_STREAM_VALUES
    return is_long and choose_executor("auto", torch.device("cuda")) == "fused"  # Triton works
