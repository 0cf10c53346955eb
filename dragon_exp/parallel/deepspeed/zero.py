"""DeepSpeed ZeRO 1, 2 and 3.

Only this file reads the engine's private tensors, and the layout tests fail if they move. The
public accessors gather every gradient on every rank, and cannot set optimizer state before a step.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.hardware.devices import wait_for
from dragon_exp.parallel.base import Strategy
from dragon_exp.parallel.collectives import Collectives
from dragon_exp.parallel.config import ZeroConfig
from dragon_exp.parallel.deepspeed.engine import import_deepspeed, start_engine


def bucket_size(sizes: Sequence[int]) -> int:
    """Elements in a gradient bucket. DeepSpeed's default takes gigabytes for any model."""
    return max(*sizes, min(sum(sizes), 2**25))


class ZeroStrategy(Strategy):
    """Each parameter is its own optimizer group, so each flat slice belongs to one name."""

    def wrap(self, model: nn.Module) -> dict[str, nn.Parameter]:
        self._stage = cast(ZeroConfig, self.config.parallel).zero_stage
        self._deepspeed = import_deepspeed(self.layout, self.ranks)
        self._host = {"device": "cpu", "pin_memory": self.root_device.type == "cuda"}
        if self._stage < 3:
            return super().wrap(model)
        # The engine would first put the whole model on the device, and only then shard it.
        on_host = "parameters" in self.offloaded
        for parameter in model.parameters():
            self.fill([parameter])
            self._deepspeed.zero.Init(
                nn.ParameterList([parameter]),
                dtype=parameter.dtype,
                remote_device="cpu" if on_host else None,
                pin_memory=self._host["pin_memory"],
            )
        return dict(model.named_parameters())

    def make_optimizer(self) -> torch.optim.Optimizer:
        optimizer = super().make_optimizer()
        optimizer.param_groups = [
            group | {"params": [parameter], "param_names": [name], "name": name}
            for group in optimizer.param_groups
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
        ]
        names = [group["param_names"][0] for group in optimizer.param_groups]
        bucket = bucket_size([shape.numel() for shape in self.shapes.values()])
        options: dict[str, Any] = {"stage": self._stage, "reduce_bucket_size": bucket}
        if self._stage == 3:
            options["stage3_param_persistence_threshold"] = 0
        for part, key in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
            if part in self.offloaded:
                options[key] = self._host
        self.runner = self._engine = start_engine(
            self._deepspeed,
            self.objective,
            optimizer,
            self.layout,
            self.config.data.batch_size,
            zero_optimization=options,
            zero_force_ds_cpu_optimizer=False,  # its CPU Adam needs a compiler, and ours is fused
        )
        self._zero, self._peers = self._engine.optimizer, Collectives(dist.group.WORLD)
        flat = (
            "fp32_partitioned_groups_flat"
            if self._stage == 3
            else "single_partition_of_fp32_groups"
        )
        self._slices = dict(zip(names, getattr(self._zero, flat), strict=True))
        self.gradient_divisor = self.layout.data
        return optimizer

    def set_trainable(self, names: Sequence[str]) -> None:
        """Nothing to do: `ZeroConfig.check` refuses to freeze or thaw in mid-run."""

    def pass_context(self, last: bool) -> AbstractContextManager[Any]:
        self._engine.set_gradient_accumulation_boundary(last)
        self._last_pass = last
        return nullcontext()

    def run_backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)
        if not self._last_pass:
            self._engine.step()  # before the boundary this only counts the pass

    def gradients(self) -> list[tuple[Tensor, int]]:
        if "optimizer" in self.offloaded:
            wait_for(self.root_device)  # until the gradients have been copied to the host
            return [(cast(Tensor, x.grad), 1) for x in self._slices.values()]
        return [(x, 1) for parts in self._zero.averaged_gradients.values() for x in parts]

    def update(self) -> None:
        self._engine.step()

    def discard(self) -> None:
        self._engine.step()  # it skips the update when the gradients are not finite
        if "optimizer" in self.offloaded:  # no pass would overwrite a NaN in the slices' padding
            torch._foreach_zero_([gradient for gradient, _ in self.gradients()])

    def close(self) -> None:
        self._engine.destroy()
        super().close()

    def optimized(self, name: str) -> Tensor:
        return self._slices.get(name, self.parameters[name])

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        shape = self.shapes[name]
        return self._peers.all_gather(tensor.to(self.root_device), 0)[: shape.numel()].view(shape)

    def part(self, name: str, whole: Tensor) -> Tensor:
        padding = len(self._slices[name]) * self.world_size - whole.numel()
        part = self._peers.slice(F.pad(whole.flatten(), (0, padding)), 0)
        return part.to(self._slices[name].device)

    def whole_weight(self, name: str) -> Tensor:
        parameter: Any = self.parameters[name]
        return self.whole(name, parameter.ds_tensor) if self._stage == 3 else parameter.detach()

    def held_tensors(self) -> list[Tensor]:
        weights = [getattr(p, "ds_tensor", p) for p in self.parameters.values()]
        return [x.detach() for x in (*weights, *self.parameters.values(), *self._slices.values())]
