"""The baselines: the BDH authors' code, or a plain loop over our readable model."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload
from dragon_exp.models.dragon.model import Dragon


class Plain(nn.Module):
    """The `dense` executor, behind the interface of the authors' model."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.model = Dragon(256, executor="dense", **work.model)

    def forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(tokens)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def generate(self, tokens: Tensor, count: int) -> Tensor:
        for _ in range(count):
            choice = self.model(tokens)[:, -1].float().softmax(-1).multinomial(1)
            tokens = torch.cat([tokens, choice], dim=1)
        return tokens


def authors(checkout: Path) -> Callable[[Workload], nn.Module]:
    spec = importlib.util.spec_from_file_location("bdh", checkout / "bdh.py")
    assert spec and spec.loader
    bdh = sys.modules["bdh"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bdh)

    def build(work: Workload) -> nn.Module:
        sizes = work.model
        multiplier = sizes.pop("n_neurons") // work.n_embd
        return bdh.BDH(bdh.BDHConfig(**sizes, mlp_internal_dim_multiplier=multiplier))

    return build
