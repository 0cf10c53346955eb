"""A carried state in fewer bytes, for `model.quant.state`.

Every packed tensor keeps the state's leading axes, [B, H, n], and only D is coded. So packing
commutes with any split of rows, heads or neurons, and tensors of zeros unpack to zero.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # values along D that share a scale
_MOST = 127


def pack_state(state: Tensor, kind: str) -> tuple[Tensor, ...]:
    """(values,) for `none` and `bf16`; (codes [..., D], scales [..., ⌈D / 32⌉]) for `int8`."""
    state = state.detach()
    if kind != "int8":
        return (state.to({"none": state.dtype, "bf16": torch.bfloat16}[kind]),)
    blocks = _blocks(state.float())
    scales = blocks.abs().amax(-1) / _MOST
    codes = blocks / scales.clamp(min=torch.finfo(scales.dtype).tiny)[..., None]
    return codes.round_().flatten(-2)[..., : state.shape[-1]].to(torch.int8).contiguous(), scales


def unpack_state(packed: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    if len(packed) == 1:
        return packed[0].to(dtype)
    codes, scales = packed
    values = (_blocks(codes) * scales[..., None]).flatten(-2)
    return values[..., : codes.shape[-1]].to(dtype).contiguous()


def _blocks(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % BLOCK
    return (F.pad(x, (0, missing)) if missing else x).unflatten(-1, (-1, BLOCK))
