"""What the built-in language models share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from dragon_exp.models.contracts import Head, Headed, Stage, Summed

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


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def is_worth_compiling(stream: Tensor) -> bool:
    """Compiling a layer pays only in training. `plan` passes fake tensors, which are a subclass."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling() and type(stream) is Tensor


def grown(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Weights for a larger vocabulary, in which each new token has the mean of the old ones'."""
    for axis, size in enumerate(shape):
        if added := size - tensor.shape[axis]:
            mean = tensor.double().mean(axis, keepdim=True).to(tensor.dtype)
            tensor = torch.cat([tensor, *[mean] * added], axis)
    return tensor


class StagedModel(nn.Module):
    """A chain of stages with counter-based dropout."""

    write: Callable[..., Tensor]  # the logits, from the last layer's stream

    def __init__(self, dropout: float, init_std: float = INIT_STD) -> None:
        super().__init__()
        self.dropout, self.init_std = dropout, init_std
        self.row_keys: Tensor | None = None
        self.is_stock = True  # whether all of its code is the built-in model's
        self.draws = False  # whether it may draw from torch's generator, as `nn.Dropout` does
        self.withdrawn: dict[type, str] = {}  # protocols that other code has broken, and how
        self._needs_logits: str | None = None  # why its head cannot be fused with a loss
        self._checksums: dict[str, Tensor | None] | None = None

    def stages(self) -> Sequence[Stage]:
        raise NotImplementedError

    def lacks(self, protocol: type) -> str | None:
        return self._needs_logits if protocol is Headed else self.withdrawn.get(protocol)

    def mark_stock(self, stock: type[nn.Module], drawn: Sequence[str]) -> None:
        """Call this last in the constructor of the built-in class `stock`.

        A run draws the parameters in `drawn` again, each from its own seed. The others keep the
        constructor's values, and so do those that a subclass's constructor goes on to change.
        """
        self.is_stock, self.draws = type(self) is stock, type(self) is not stock
        for name in ("forward", "stages", "advance", "write"):
            if getattr(type(self), name, None) is not getattr(stock, name, None):
                self._needs_logits = f"{type(self).__name__} has its own {name}"
        may_change = type(self).__init__ is not stock.__init__
        # On meta a checksum has no value, so `start_model` then builds the model on the CPU.
        self._checksums = {name: self._checksum(name) if may_change else None for name in drawn}

    def is_drawn(self, name: str) -> bool:
        """Whether a run draws this parameter from its seed: see `mark_stock`."""
        if self._checksums is None:
            return True
        if name not in self._checksums:
            return False
        before = self._checksums[name]
        return before is None or (not before.is_meta and torch.equal(before, self._checksum(name)))

    def _checksum(self, name: str) -> Tensor:
        return self.get_parameter(name).detach().sum()

    def initial_value(self, name: str, generator: torch.Generator) -> Tensor:
        parameter = self.get_parameter(name)
        if not self.is_drawn(name):
            return parameter.detach()
        return torch.randn(parameter.shape, generator=generator, device="cpu") * self.init_std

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

    def head_modules(self) -> Sequence[nn.Module]:
        return [self]

    def write_with(self, head: Head, stream: Tensor) -> object:
        """`write`, with `head` in place of its product."""
        return self.write(stream, head)

    def logits_or_loss(self, stream: Tensor, head: Head | None) -> Tensor:
        if head is not None:
            # An edited `write` may do more to the logits. Then it needs them whole.
            with suppress(TypeError, AttributeError):
                if isinstance(found := self.write_with(head, stream), Summed):
                    return found.loss
            self._needs_logits = "its write does more than one product"
        return self.write(stream)

    def forward(
        self, tokens: Tensor, starts: Tensor | None = None, head: Head | None = None
    ) -> Tensor:
        """Logits [B, T, vocab] for tokens [B, T]. Bool `starts` [B, T] marks new documents."""
        x, keys = tokens, self.dropout_keys(tokens)
        given = {"starts": starts, "head": head}
        for stage in self.stages(**{name: x for name, x in given.items() if x is not None}):
            x = stage.run(x, keys)
        return x
