"""A language model of your own: gated causal convolutions. `model/gated_conv.yaml` names it.

    python -m dragon_exp --config-dir examples/language_model model=gated_conv

`forward` is all that one device, DDP and FSDP need. The two methods after it are optional.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp import Stage


class Block(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.conv = nn.Conv1d(width, width, kernel, groups=width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor, row_keys: Tensor | None = None) -> Tensor:
        """x is [B, T, width]. A stage is also handed dropout keys, unused here."""
        past = F.pad(self.norm(x).mT, (self.conv.kernel_size[0] - 1, 0))  # on the left: causal
        return x + self.down(F.glu(self.up(self.conv(past).mT)))


class GatedConv(nn.Module):
    """`vocab_size` comes from the data, and the other arguments from the config."""

    def __init__(self, vocab_size: int, width: int, depth: int, kernel: int) -> None:
        super().__init__()
        # The `freeze` presets look for the names `embed` and `lm_head`.
        self.embed = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, kernel) for _ in range(depth))
        self.lm_head = nn.Linear(width, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits [B, T, vocab] for tokens [B, T]."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.lm_head(x)

    def hidden_matrices(self) -> list[str]:
        """For `optimizer=muon`."""
        names = dict(self.named_parameters())
        return [name for name in names if name.endswith(("up.weight", "down.weight"))]

    def stages(self) -> list[Stage]:
        """For pipelines and `memory.recompute_every`, and for FSDP to gather a block at a time."""

        def names(module: str) -> list[str]:
            return [name for name, _ in self.get_submodule(module).named_parameters(module)]

        return [
            Stage(lambda tokens, _: self.embed(tokens), names("embed")),
            *(Stage(block, names(f"blocks.{i}")) for i, block in enumerate(self.blocks)),
            Stage(lambda x, _: self.lm_head(x), names("lm_head")),
        ]
