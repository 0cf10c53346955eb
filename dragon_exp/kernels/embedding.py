"""An embedding whose backward pass is quick for a small vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_ONE_HOT = 2**21  # tokens × vocabulary


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.vocab_size = len(weight)
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        tokens = ctx.saved_tensors[0].flatten()
        chosen = torch.arange(ctx.vocab_size, device=tokens.device)[:, None] == tokens
        return chosen.to(d_out.dtype) @ d_out.reshape(len(tokens), -1), None


class Embedding(nn.Embedding):
    """On a GPU torch adds equal tokens' gradients one by one, and bytes repeat often.

    A product with the tokens' one-hot matrix is the same sum, in a quarter of the time.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.is_cuda and 0 < tokens.numel() * self.num_embeddings <= _MAX_ONE_HOT:
            return _Lookup.apply(self.weight, tokens)
        return super().forward(tokens)
