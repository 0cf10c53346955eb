"""`layer.residual` as one Triton kernel each way."""

from typing import Any

import torch
from torch import Tensor

from dragon_exp.kernels.triton import steps as triton_steps


@torch.library.custom_op("dragon_exp::residual", mutates_args=())
def residual(v: Tensor, out: Tensor) -> Tensor:
    return triton_steps.residual(v, out)


@torch.library.custom_op("dragon_exp::residual_backward", mutates_args=())
def residual_backward(d_after: Tensor, v: Tensor, out: Tensor) -> list[Tensor]:
    return triton_steps.residual_backward(d_after, v, out)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


residual.register_fake(lambda v, out: v.new_empty(v.shape))
residual_backward.register_fake(lambda _, v, out: [v.new_empty(v.shape), out.new_empty(v.shape)])
residual.register_autograd(
    lambda ctx, d_after: tuple(residual_backward(d_after, *ctx.saved_tensors)), setup_context=_save
)
