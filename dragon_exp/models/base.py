"""What the built-in language models share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dragon_exp.models.contracts import Stage

INIT_STD = 0.02


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and restore each submodule's own mode on exit."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


class StagedModel(nn.Module):
    """A chain of stages with counter-based dropout."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.row_keys: Tensor | None = None

    def stages(self) -> Sequence[Stage]:
        raise NotImplementedError

    def initial_value(self, name: str, generator: torch.Generator) -> Tensor:
        shape = self.get_parameter(name).shape
        return torch.randn(shape, generator=generator, device="cpu") * INIT_STD

    def dropout_keys(self, tokens: Tensor) -> Tensor | None:
        """The rows' keys, or None when nothing is dropped. Outside a run, torch draws them."""
        if not self.training or self.dropout == 0:
            return None
        if self.row_keys is None:
            return torch.randint(2**31 - 1, tokens.shape[:1], device=tokens.device).int()
        if len(self.row_keys) != len(tokens):
            raise ValueError(
                f"The model got {len(tokens)} rows, but its dropout has keys for the micro-batch's "
                f"{len(self.row_keys)}. Set model.row_keys to one key a row, or to None."
            )
        return self.row_keys

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits [B, T, vocab] for tokens [B, T]."""
        x, keys = tokens, self.dropout_keys(tokens)
        for stage in self.stages():
            x = stage.run(x, keys)
        return x
