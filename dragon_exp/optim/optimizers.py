"""AdamW, SGD and Muon, for any layout and for a captured step.

They differ from torch's in what they accept: `lr` and `weight_decay` may be device tensors, and a
parameter may be one rank's shard. A parameter without a gradient is left alone, state included.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dragon_exp.optim.lists import by_device_and_dtype, chunks, flat_chunks

Group = dict[str, Any]
_STACK_ELEMENTS = 2**23  # the most in a stack of Muon's matrices: 32 MiB in fp32


class Shards(Protocol):
    """How a layout splits a parameter, and tensors shaped like it, over the ranks."""

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """The whole tensor, from every rank's part of it."""

    def part(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of a whole tensor."""


def local(tensor: Tensor) -> Tensor:
    """The elements that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class BuiltinOptimizer(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameters in by_device_and_dtype(p for p in group["params"] if p.grad is not None):
                self.update(_on_device(group, parameters[0].device), parameters)
        return loss

    def update(self, group: Group, parameters: list[Tensor]) -> None:
        raise NotImplementedError

    def buffers(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        """Each parameter's state `key`, which starts at zero."""
        for p in parameters:
            if key not in self.state[p]:
                zero = torch.zeros((), device=p.device) if key == "step" else torch.zeros_like(p)
                self.state[p][key] = zero
        return [local(self.state[p][key]) for p in parameters]


def _on_device(group: Group, device: torch.device) -> Group:
    """On CUDA, make `lr` and `weight_decay` tensors, so that eager and captured steps agree."""
    if device.type != "cuda" or isinstance(group["lr"], Tensor):
        return group
    return group | {
        k: torch.full((), float(group[k]), device=device) for k in ("lr", "weight_decay")
    }


def _weights_and_gradients(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return [local(p) for p in parameters], [local(p.grad) for p in parameters if p.grad is not None]


def _decay(weights: list[Tensor], group: Group) -> None:
    if isinstance(group["weight_decay"], Tensor) or group["weight_decay"]:
        torch._foreach_mul_(flat_chunks(weights), 1 - group["lr"] * group["weight_decay"])


class AdamW(BuiltinOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        **more: Any,
    ) -> None:
        super().__init__(
            params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **more)
        )

    def update(self, group: Group, parameters: list[Tensor]) -> None:
        weights, gradients = _weights_and_gradients(parameters)
        _decay(weights, group)  # torch's kernel takes the decay only as a constant
        # The fused kernel reads memory in order, whatever the strides.
        gradients = [
            g if g.stride() == w.stride() else torch.empty_like(w).copy_(g)
            for w, g in zip(weights, gradients, strict=True)
        ]
        steps = self.buffers(parameters, "step")
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            flat_chunks(weights),
            flat_chunks(gradients),
            flat_chunks(self.buffers(parameters, "exp_avg")),
            flat_chunks(self.buffers(parameters, "exp_avg_sq")),
            [],
            [step for step, parts in zip(steps, chunks(weights), strict=True) for _ in parts],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=0.0,
            eps=group["eps"],
            maximize=False,
        )


class SGD(BuiltinOptimizer):
    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def update(self, group: Group, parameters: list[Tensor]) -> None:
        weights, gradients = _weights_and_gradients(parameters)
        directions = list(torch._foreach_mul(weights, group["weight_decay"]))
        torch._foreach_add_(directions, gradients)
        if group["momentum"]:
            buffers = self.buffers(parameters, "momentum_buffer")
            torch._foreach_mul_(buffers, group["momentum"])
            torch._foreach_add_(buffers, directions)
            directions = buffers
        torch._foreach_sub_(weights, torch._foreach_mul(directions, group["lr"]))


class Muon(AdamW):
    """Keller Jordan's Muon for groups marked `muon`, and AdamW for the others."""

    def __init__(
        self,
        params: Iterable[Any],
        momentum: float = 0.95,
        per_head: bool = True,
        adjust_lr: str = "match_rms_adamw",
        dtype: torch.dtype = torch.float32,
        shards: Shards | None = None,
        **adam: Any,
    ) -> None:
        super().__init__(params, muon=False, momentum=momentum, **adam)
        self.per_head, self.adjust_lr, self.dtype, self.shards = per_head, adjust_lr, dtype, shards

    def update(self, group: Group, parameters: list[Tensor]) -> None:
        if not group["muon"]:
            return super().update(group, parameters)
        weights, gradients = _weights_and_gradients(parameters)
        buffers = self.buffers(parameters, "momentum_buffer")
        torch._foreach_mul_(buffers, group["momentum"])
        torch._foreach_add_(buffers, gradients)
        _decay(weights, group)
        for stack in self._stacks(group, set(map(id, parameters))):
            for index, change in zip(stack, self._changes([*stack.values()]), strict=True):
                if self.shards is not None:
                    change = self.shards.part(group["param_names"][index], change)
                local(group["params"][index]).sub_(local(change) * group["lr"])

    def _stacks(self, group: Group, taken: set[int]) -> Iterator[dict[int, Tensor]]:
        """The whole directions, by their index in the group. Those of a stack have one shape."""
        stacks: dict[torch.Size, dict[int, Tensor]] = {}
        for index, p in enumerate(group["params"]):
            if id(p) not in taken:
                continue
            direction = p.grad.add(self.state[p]["momentum_buffer"], alpha=group["momentum"])
            if self.shards is not None:
                direction = self.shards.whole(group["param_names"][index], direction)
            stacks.setdefault(direction.shape, {})[index] = direction
            if len(stacks[direction.shape]) >= stack_size(direction):
                yield stacks.pop(direction.shape)
        yield from stacks.values()

    def _changes(self, directions: list[Tensor]) -> Tensor:
        """The updates at lr 1. [H, D, n] is H matrices if `per_head`, else one of H·n columns."""
        stack = torch.stack(directions) if len(directions) > 1 else directions[0][None]
        joined = stack.ndim > 3 and not self.per_head
        stack = stack.movedim(-2, 1) if joined else stack
        matrices = (stack.flatten(2) if joined else stack).squeeze(0)
        rows, columns = matrices.shape[-2:]
        if self.adjust_lr == "original":
            scale = max(1, rows / columns) ** 0.5
        else:
            scale = 0.2 * max(rows, columns) ** 0.5
        changes = (orthogonalize(matrices, self.dtype).to(stack.dtype) * scale).view(stack.shape)
        return changes.movedim(1, -2) if joined else changes


def stack_size(like: Tensor) -> int:
    """How many such tensors Muon takes at once. A stack costs about 50 kernels, even if small."""
    return max(1, _STACK_ELEMENTS // like.numel()) if like.is_cuda else 1


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Five Newton-Schulz steps, which take each singular value to about 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.mT if tall else x).contiguous()
