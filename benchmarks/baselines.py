"""The baselines: the BDH authors' code and nanoGPT, or a plain loop over our readable models."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload
from dragon_exp.models.dragon.model import Dragon
from dragon_exp.models.gpt import GPT


class Plain(nn.Module):
    """The GPT, or the `dense` executor, behind the interface of the authors' model."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        kind = GPT if work.is_gpt else partial(Dragon, executor="dense")
        self.model = kind(work.vocab_size, **work.model)

    def forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(tokens)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def generate(self, tokens: Tensor, count: int) -> Tensor:
        for _ in range(count):
            choice = self.model(tokens)[:, -1].float().softmax(-1).multinomial(1)
            tokens = torch.cat([tokens, choice], dim=1)
        return tokens


def _imported(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec and spec.loader
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def nanogpt(checkout: Path) -> Callable[[Workload], nn.Module]:
    """With the settings of its train.py: no biases, and a vocabulary padded to a multiple of 64."""
    code = _imported(checkout / "model.py")

    def build(work: Workload) -> nn.Module:
        sizes = {key: value for key, value in work.model.items() if key != "n_neurons"}
        padded = -(-work.vocab_size // 64) * 64
        with redirect_stdout(None):
            return code.GPT(code.GPTConfig(work.seq_len, padded, **sizes, bias=False))

    return build


def authors(checkout: Path) -> Callable[[Workload], nn.Module]:
    bdh = _imported(checkout / "bdh.py")

    def build(work: Workload) -> nn.Module:
        sizes = work.model
        multiplier = sizes.pop("n_neurons") // work.n_embd
        return bdh.BDH(bdh.BDHConfig(**sizes, mlp_internal_dim_multiplier=multiplier))

    return build
