"""The sections of the config that offer no choices: trainer, checkpoint, run and memory."""

import re
from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import execution, result
from dragon_exp.errors import UsageError


@dataclass
class TrainerConfig:
    max_steps: int = result(
        500, "Optimizer updates. It may be raised to train on.", least=1, below=2**63
    )
    max_tokens: int | None = result(
        None, "Or the tokens to train on, rounded up to whole steps.", least=1, below=2**62
    )
    max_epochs: float | None = result(
        None, "Or the passes over the data, rounded up to whole steps.", above=0, most=10**6
    )
    stop_at: int | None = execution(None, "Save and stop at this step.", least=1)
    max_time: float | str | None = execution(
        None, "Save and stop after this long: seconds, `90m`, `2h` or `[[DD:]HH:]MM:SS`.", above=0
    )
    val_every: int | None = execution(
        250, "Steps between validations, besides the first and last; 0 or null is none.", least=0
    )
    log_every: int = execution(10, "Steps between rows of metrics.", least=1)
    accelerator: Literal["auto", "cuda", "mps", "cpu"] = execution("auto", "Kind of device.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = result(
        "auto", "Dtype of the products: `auto` is bf16 on a GPU that has it, otherwise fp32."
    )
    compile: Literal["auto"] | bool = execution(
        "auto",
        "Run the model and its loss through `torch.compile`: `auto` compiles only the GPT's "
        "blocks, in a long run on a GPU.",
    )
    capture: Literal["auto"] | bool = execution(
        "auto", "Replay the step as a CUDA graph: `auto` is on GPUs, with built-in parts."
    )
    deterministic: Literal["auto"] | bool = execution(
        "auto",
        "Hold torch to kernels that repeat exactly: `auto` is with a built-in model and task.",
    )
    profile_steps: int = execution(0, "Trace this many steps, after 3 to warm up.", least=0)

    @property
    def max_seconds(self) -> float | None:
        if not isinstance(self.max_time, str):
            return self.max_time
        units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
        if found := re.fullmatch(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e[-+]?\d+)?)([smhd]?)", self.max_time):
            return float(found[1]) * units[found[2] or "s"]
        if re.fullmatch(r"\d+(:\d+){1,3}(\.\d+)?", self.max_time):
            parts = reversed(self.max_time.split(":"))
            return sum(float(n) * unit for n, unit in zip(parts, units.values(), strict=False))
        raise UsageError(
            f"trainer.max_time={self.max_time} is not a duration. "
            "Give seconds, 90m, 2h or HH:MM:SS."
        )


@dataclass
class CheckpointConfig:
    every: int | None = execution(500, "Steps between checkpoints; 0 or null is none.", least=0)
    every_minutes: float | None = execution(30.0, "Also save when this long has passed.", above=0)
    keep_last: int = execution(2, "Newest checkpoints kept.", least=1)
    keep_best: bool | int = execution(1, "Checkpoints kept for their validation loss.", least=0)
    format: Literal["full", "sharded"] = execution(
        "full", "Whole tensors written by rank 0, or a shard by each rank."
    )
    async_write: bool = execution(False, "Write from a copy in memory while training goes on.")


@dataclass
class RunConfig:
    root: str = execution("outputs", "The folder that holds runs.")
    name: str | None = execution(None, "The run's name; null is a new one, or the SLURM job's.")
    dir: str | None = execution(None, "The run's, or the sweep's, folder; null is `root/name`.")
    tags: list[str] = execution([], "Labels, for W&B.")
    mode: Literal["auto", "fresh", "resume"] = execution(
        "auto", "`auto` continues a run if there is one; the others insist."
    )
    init_from: str | None = result(
        None, "Start from the weights of a run, a checkpoint, an export or a BDH state dict."
    )
    fork_from: str | None = result(
        None, "Or [fork](forks.md) a checkpoint: keep its step, optimizer and place in the data."
    )


@dataclass
class MemoryConfig:
    recompute_every: int = execution(
        0, "Keep only the input of every so many layers and recompute the rest; 0 is off.", least=0
    )
    lean: bool = execution(False, "Keep none of Dragon's neuron-sized activations for backward.")
    offload: Literal["none", "activations", "optimizer", "parameters", "all"] = execution(
        "none", "What waits in the host's memory instead of the GPU's."
    )
    budget_mb: float | None = execution(None, "The most MiB that a rank's tensors take.", above=0)
