"""`layer.residual` for the `fused` executor: one Triton kernel forward, and one backward."""

from typing import Any

from torch import Tensor
from torch.library import custom_op

from dragon_exp.kernels.triton import steps

residual = custom_op("dragon_exp::residual", steps.residual, mutates_args=())
residual_backward = custom_op(
    "dragon_exp::residual_backward", steps.residual_backward, mutates_args=()
)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


residual.register_fake(lambda v, out: v.new_empty(v.shape))
residual_backward.register_fake(lambda _, v, out: [v.new_empty(v.shape), out.new_empty(v.shape)])
residual.register_autograd(
    lambda ctx, d_after: tuple(residual_backward(d_after, *ctx.saved_tensors)), setup_context=_save
)
