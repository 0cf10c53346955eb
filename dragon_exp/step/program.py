"""A whole training step, recorded once and replayed. The idea is RealmOA's `TrainingProgram`."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from dragon_exp.hardware.devices import wait_for
from dragon_exp.hardware.graphs import GraphedFunction
from dragon_exp.optim.optimizers import BuiltinOptimizer
from dragon_exp.step.operators import trace_operators


class TrainingProgram:
    """Zero-grad, forward, backward and the optimizer's step, at fixed shapes, as one CUDA graph.

    `loss(model, inputs)` returns a scalar; `example` gives the shapes of the inputs: a tensor, or
    tuples, lists and dicts of them. Building a program changes nothing, and each `replay` is
    exactly one update. Changes to the learning rate take effect; a change to which parameters
    train records the step again. Without CUDA the step runs eagerly.
    """

    _recorded_with: list[Any] | None
    _run: GraphedFunction[Tensor]

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[[nn.Module, Any], Tensor],
        example: Any,
    ) -> None:
        self.model, self.optimizer, self._loss = model, optimizer, loss
        self._parameters = list(model.parameters())
        self.device = self._parameters[0].device
        self._captures = self.device.type == "cuda"
        if self._captures and not all(g.get("capturable", True) for g in optimizer.param_groups):
            raise ValueError(
                "Build the optimizer with capturable=True, so that it can be recorded."
            )
        self._inputs = tree_map_only(Tensor, lambda x: x.to(self.device, copy=True), example)
        self._slots, self._structure = tree_flatten(self._inputs)
        self._settings = [
            (group, key) for group in optimizer.param_groups for key in self._tensor_settings(group)
        ]
        self._values = torch.zeros(len(self._settings), device=self.device)
        self._sent: list[float] = []
        self._signature = _signature(self._slots)
        self.reset()
        program = weakref.ref(self)  # the optimizer must not keep a graph's memory alive

        def mark_stale(*_: Any) -> None:
            if (alive := program()) and not alive._stepping:
                alive._stale = True

        optimizer.register_step_post_hook(mark_stale)
        optimizer.register_load_state_dict_post_hook(mark_stale)

    def upload(self, inputs: Any) -> None:
        """Copy inputs into their fixed slots, without waiting for the device."""
        leaves, structure = tree_flatten(inputs)
        if structure != self._structure or _signature(leaves) != self._signature:
            raise ValueError(
                f"This program takes {self._signature}, not {_signature(leaves)}. "
                "Pad the batch, or build a program for each shape."
            )
        for slot, leaf in zip(self._slots, leaves, strict=True):
            if isinstance(slot, Tensor):
                _send(leaf, slot)

    def replay(self) -> None:
        """Start one update on the inputs last uploaded, and return without waiting for it."""
        if self._stale:
            raise RuntimeError(
                "The optimizer stepped or loaded a state outside this program. Call reset() first."
            )
        if (fixed := self._constants()) != self._recorded_with:
            self._recorded_with, self._run = fixed, GraphedFunction(self.device, free_cache=True)
        self._send_settings()
        self._last = self._run(self._step)
        self.replay_count += 1

    def replay_and_wait(self) -> float:
        """One update, and its loss."""
        self.replay()
        return float(self._last)

    def replay_timed(self) -> float:
        """One update, and the seconds that it took from an idle device to an idle device."""
        self.wait()
        start = time.perf_counter()
        self.replay()
        self.wait()
        return time.perf_counter() - start

    @property
    def last_loss(self) -> float | None:
        """The loss before the last update. Reading it waits for the device."""
        return float(self._last) if self.replay_count else None

    def is_complete(self) -> bool:
        return not self._captures or torch.cuda.current_stream(self.device).query()

    def wait(self) -> None:
        wait_for(self.device)

    def reset(self) -> None:
        """Drop the recording and the count. Weights and optimizer state stay as they are."""
        self.wait()
        self.replay_count = 0
        self._stepping = self._stale = False
        self._recorded_with = None
        self._run = GraphedFunction(self.device, free_cache=True)

    def diagnostics(self) -> dict[str, Any]:
        """How the step runs. Like the other reports, it is ready for `json.dumps`."""
        return {
            "mode": "cuda_graph" if self._captures else "eager",
            "reason": None if self._captures else f"{self.device.type} has no CUDA graphs",
            "device": str(self.device),
            "captured": self._run.graph is not None,
            "replay_count": self.replay_count,
            "inputs": [str(form) for form in self._signature],
            "trainable_parameters": sum(p.numel() for p in self._parameters if p.requires_grad),
        }

    def compilation_report(self) -> dict[str, Any]:
        """The stages of the current recording that have run, with their seconds."""
        return {"stages": [{"name": k, "seconds": s} for k, s in self._run.seconds.items()]}

    def graph_report(self) -> dict[str, Any]:
        """The step's operators and their inputs, from a trial step that is then undone."""
        self._send_settings()
        with _rolled_back(self.model, self.optimizer, self.device):
            return {"nodes": trace_operators(self._step)}

    def run_step(self, inputs: Any) -> Tensor:
        """The step to record. An override must never make the host wait for the device."""
        self.optimizer.zero_grad()
        loss = self._loss(self.model, inputs)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def _send_settings(self) -> None:
        values = [float(group[key]) for group, key in self._settings]
        if values != self._sent:
            self._sent = values
            _send(torch.tensor(values), self._values)

    def _step(self) -> Tensor:
        """`run_step`, with the optimizer reading its settings from the device."""
        plain = [group[key] for group, key in self._settings]
        for (group, key), slot in zip(self._settings, self._values, strict=True):
            group[key] = slot
        self._stepping = True
        try:
            with torch.enable_grad():
                return self.run_step(self._inputs)
        finally:
            self._stepping = False
            for (group, key), value in zip(self._settings, plain, strict=True):
                group[key] = value

    def _tensor_settings(self, group: dict[str, Any]) -> tuple[str, ...]:
        """The settings that this optimizer can take as tensors."""
        if not self._captures:
            return ()
        if isinstance(self.optimizer, BuiltinOptimizer):
            return ("lr", "weight_decay")
        return ("lr",) if group.get("capturable") or group.get("fused") else ()

    def _constants(self) -> list[Any]:
        """Everything that a recording treats as constant. A change means recording again."""
        groups = [
            {k: v for k, v in group.items() if k not in ("params", *self._tensor_settings(group))}
            for group in self.optimizer.param_groups
        ]
        return [self.model.training, [p.requires_grad for p in self._parameters], groups]


def _signature(leaves: list[Any]) -> list[Any]:
    return [(x.dtype, list(x.shape)) if isinstance(x, Tensor) else x for x in leaves]


def _send(source: Tensor, slot: Tensor) -> None:
    # CUDA takes up to 64 KiB from pageable memory without making the host wait.
    is_slow = slot.is_cuda and source.is_cpu and source.nbytes > 2**16
    pinned = source.pin_memory() if is_slow else source
    slot.copy_(pinned, non_blocking=slot.is_cuda)


@contextmanager
def _rolled_back(
    model: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device
) -> Iterator[None]:
    """On exit, restore in place everything that a step changes."""
    state = {p: dict(entry) for p, entry in optimizer.state.items()}
    kept = [x for entry in state.values() for x in entry.values() if isinstance(x, Tensor)]
    copies = [(x, x.detach().clone()) for x in (*model.parameters(), *model.buffers(), *kept)]
    gradients = [(p, p.grad) for p in model.parameters()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        optimizer.state.clear()
        optimizer.state.update(state)
        for tensor, copy in copies:
            tensor.data.copy_(copy)
        for parameter, gradient in gradients:
            parameter.grad = gradient
