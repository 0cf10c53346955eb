"""Dragon's layer over an image's patches: the student of `task=distill`."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.kernels.dropout import drop
from dragon_exp.kernels.layer import norm, residual, wide
from dragon_exp.models.base import INIT_STD, StagedModel
from dragon_exp.models.contracts import Stage
from dragon_exp.models.dragon.lowbit.config import MATRICES

POSITION_STD = 0.2  # a projected patch has about 0.5
TEXTURE_FLOOR = 0.03  # lower contrast is not scaled up to unit variance, since it is noise


def _normal(*shape: int, std: float = INIT_STD) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * std)


class PatchEmbedding(nn.Module):
    """The class token, then the patches row by row, each with its row's and column's vectors."""

    def __init__(self, image_size: int, patch_size: int, n_embd: int) -> None:
        super().__init__()
        self.image_size, self.patch_size = image_size, patch_size
        self.weight = _normal(n_embd, 3 * patch_size**2)
        self.rows = _normal(image_size // patch_size, n_embd, std=POSITION_STD)
        self.columns = _normal(image_size // patch_size, n_embd, std=POSITION_STD)
        self.class_token = _normal(n_embd, std=POSITION_STD)

    def forward(self, pixels: Tensor) -> Tensor:
        side, size = self.image_size, self.patch_size
        if pixels.shape[1:] != (3, side, side) or not pixels.is_floating_point():
            raise ValueError(
                f"The model reads floats from 0 to 1 as [rows, 3, {side}, {side}], not "
                f"{pixels.dtype} as {list(pixels.shape)}."
            )
        cut = pixels.unfold(2, size, size).unfold(3, size, size).movedim(1, 3).flatten(4)
        # Scale a patch's texture to unit variance, or its mean colour would dominate.
        colour = cut.mean(-1, keepdim=True)
        texture = F.rms_norm(cut - colour, cut.shape[3:], eps=TEXTURE_FLOOR**2)
        patches = F.linear((texture + (colour - 0.5) / 2).flatten(3), self.weight)
        placed = (patches + self.rows[:, None] + self.columns).flatten(1, 2)
        return torch.cat((self.class_token.expand(len(pixels), 1, -1), placed), dim=1)


def attend(x: Tensor, v: Tensor) -> Tensor:
    """Each token's mean of v [B, 1, T, D], weighted by its scores x_t · x_s; x is [B, H, T, n]."""
    scores = (x @ x.mT).to(wide(x.dtype))
    totals = scores.sum(-1, keepdim=True)
    # A token with no active neuron has only zero scores, and gets zero.
    return (scores / torch.where(totals > 0, totals, 1)).to(v.dtype) @ v


class DragonVision(StagedModel):
    """From pixels [B, 3, S, S] in 0..1 to features [B, 1 + patches, n_features], class token first.

    The first and last modules are named as a language model's, so the `freeze` presets find them.
    """

    def __init__(
        self,
        image_size: int,
        patch_size: int,
        n_features: int,
        n_layer: int,
        n_embd: int,
        n_head: int,
        n_neurons: int,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(dropout)
        self.n_layer = n_layer
        self.embed = PatchEmbedding(image_size, patch_size, n_embd)
        self.encoder = _normal(n_head, n_embd, n_neurons // n_head)
        self.encoder_v = _normal(n_head, n_embd, n_neurons // n_head)
        self.decoder = _normal(n_neurons, n_embd)
        self.lm_head = nn.Linear(n_embd, n_features)

    def layer(self, index: int, v: Tensor, keys: Tensor | None) -> Tensor:
        """The language model's layer, with no mask and no rotation. v is [B, T, D]."""
        x = torch.relu(v[:, None] @ self.encoder)
        a = norm(attend(x, v[:, None]))
        g = (x * torch.relu(a @ self.encoder_v)).transpose(1, 2).flatten(2)
        return residual(v, drop(g, self.dropout, keys, index) @ self.decoder)

    def stages(self) -> Sequence[Stage]:
        embedding = [f"embed.{name}" for name in ("weight", "rows", "columns", "class_token")]
        return [
            Stage(lambda pixels, _: norm(self.embed(pixels)), embedding),
            *(Stage(partial(self.layer, index), MATRICES) for index in range(self.n_layer)),
            Stage(lambda v, _: self.lm_head(v), ["lm_head.weight", "lm_head.bias"]),
        ]

    def initial_value(self, name: str, generator: torch.Generator) -> Tensor:
        value = super().initial_value(name, generator)
        if name in ("embed.rows", "embed.columns", "embed.class_token"):
            return value * (POSITION_STD / INIT_STD)
        return value.zero_() if name == "lm_head.bias" else value

    def hidden_matrices(self) -> Sequence[str]:
        return MATRICES
