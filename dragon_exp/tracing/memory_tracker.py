"""Follows fake tensors through a step: when each is alive, what it is for, and what is sent."""

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch._C._distributed_c10d import FakeWork
from torch._library.custom_ops import OPDEFS
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from dragon_exp.kernels.triton.gpu import H100
from dragon_exp.optim.optimizers import local
from dragon_exp.tracing.allocator import Allocator, Block
from dragon_exp.tracing.fake_tensors import DEVICE, aten

KINDS = ("weights", "gradients", "optimizer", "activations", "state", "workspace")
CUBLAS_WORKSPACE = 32 * 2**20  # for each thread and stream that multiplies, from Hopper on
_ALIVE = sys.maxsize
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DEVICE_OF = torch.ops.prim.device.default
# Each collective's name, and which argument is its whole tensor.
_COLLECTIVES = {
    "allreduce_": ("all_reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
}
_FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_backward.default
_EFFICIENT_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default


@dataclass(eq=False)
class Allocation:
    """Time is counted in allocations. This one is alive while born <= time < died."""

    size: int
    born: int
    phase: str
    on_device: bool
    died: int = _ALIVE
    kind: str | None = None  # one of KINDS; None counts as workspace
    terms: tuple["Allocation", ...] = ()  # the gradients that autograd added to make it
    is_product: bool = False

    @property
    def is_alive(self) -> bool:
        return self.died == _ALIVE


def tensors_in(tree: Any) -> list[Tensor]:
    return [local(x) for x in tree_leaves(tree) if isinstance(x, Tensor)]


@cache
def _decomposition(op: Any) -> Any:
    """The code inside a composite operator, if any. Running it shows the operator's temporaries."""
    if op.namespace == "dragon_exp":
        return OPDEFS[op.name()]._init_fn
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
        return lambda *args, **options: op._op_dk(_COMPOSITE, *args, **options)
    return None


def _attention_buffer(op: Any, queries: Tensor) -> int:
    """Bytes of the fp32 buffer for the queries' gradient. Deterministic flash has one a split."""
    is_split = op is _FLASH_BACKWARD and torch.are_deterministic_algorithms_enabled()
    splits = -(-H100.processors // queries.shape[:2].numel()) if is_split else 1
    return 4 * queries.numel() * splits


class MemoryTracker(TorchDispatchMode):
    """Use it inside `fake_mode`, through `recording`. The caller sets `phase`."""

    def __init__(self, alignment: int = 1) -> None:
        super().__init__()
        self.alignment = alignment
        self.phase = "setup"  # "passes" is recorded as "forward" and "backward"
        self.blocks: list[Allocation] = []  # in order of time
        self.flops = 0  # of the passes
        self.sent = Counter[str]()  # bytes by collective, as a ring sends them
        self._live: dict[int, Allocation] = {}
        self._forward_since: int | None = None
        self._depth = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def resized(storage: UntypedStorage, size: int) -> UntypedStorage:
            """FSDP allocates and frees gathered weights by resizing, which calls no operator."""
            resize(storage, size)
            if old := self._live.get(id(storage)):
                old.died, old.kind = len(self.blocks), "weights"
                self._live[id(storage)] = self._allocate(size, old.on_device)
                self._live[id(storage)].kind = "weights"
            return storage

        with patch.multiple(UntypedStorage, resize_=resized), self:
            yield

    def block_of(self, tensor: Tensor) -> Allocation | None:
        return self._live.get(id(tensor.untyped_storage()))

    def mark(self, kind: str, tree: Any) -> None:
        """Set the kind of these tensors, and of the gradients that were summed to make them."""
        blocks = [block for x in tensors_in(tree) if (block := self.block_of(x))]
        while blocks:
            block = blocks.pop()
            block.kind = kind
            blocks += block.terms

    def mark_remaining(self, kind: str, since: int = 0) -> None:
        """Set the kind of live allocations from `since` on that have none or are activations."""
        for block in self._live.values():
            if block.born >= since and block.kind in (None, "activations"):
                block.kind = kind

    def alive(self) -> list[int]:
        """The bytes of each of KINDS on the device now."""
        blocks = [block for block in self._live.values() if block.on_device]
        return [sum(b.size for b in blocks if (b.kind or "workspace") == kind) for kind in KINDS]

    def history(self, on_device: bool = True) -> np.ndarray:
        """[time, KINDS]: the bytes alive after each allocation."""
        end, overwritten = len(self.blocks), set(self._in_place().values())
        changes = np.zeros((end + 1, len(KINDS)), dtype=np.int64)
        for block in self.blocks:
            if block.on_device == on_device:
                column = KINDS.index(block.kind or "workspace")
                changes[block.born, column] += block.size
                changes[min(block.died, end) - (block in overwritten), column] -= block.size
        return changes.cumsum(0)[:end]

    def reserved(self, captured_from: int | None) -> int:
        """The most that CUDA's allocator would reserve, with a graph captured from that time."""
        allocator, held, in_place = Allocator(), dict[Allocation, Block](), self._in_place()
        dying, handles = defaultdict[int, list[Allocation]](list), set[tuple[bool, bool]]()
        for block in self.blocks:
            for dead in dying.pop(block.born, []):
                if dead in held:
                    allocator.free(held.pop(dead))
            if block.born == captured_from:
                allocator.empty_cache()
            pool = "default"
            if captured_from is not None and block.phase in ("forward", "backward", "update"):
                pool = "warm-up" if block.born < captured_from else "graph"
            if block.on_device and block.size:
                old = held.pop(in_place[block]) if block in in_place else None
                held[block] = old or allocator.allocate(block.size, pool)
                dying[block.died].append(block)
            handle = pool == "default", block.phase == "backward"  # its stream and its thread
            if block.is_product and handle not in handles:
                handles.add(handle)
                allocator.allocate(CUBLAS_WORKSPACE, pool)  # never freed, so its segment stays
        return allocator.most

    def _in_place(self) -> dict[Allocation, Allocation]:
        """Each sum, and the term that autograd would overwrite with it outside a dispatch mode."""
        return {b: b.terms[0] for b in self.blocks if b.terms and b.terms[0].died == b.born + 1}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor calls again with this rank's local tensors
        if op is _DEVICE_OF:
            return args[0].device
        kwargs = kwargs or {}
        if op.namespace == "c10d":
            return self._collective(op, args)
        node = torch._C._current_autograd_node()
        self._note_direction(node)
        if body := _decomposition(op):
            self._depth += 1
            try:
                with self:
                    return body(*args, **kwargs)
            finally:
                self._depth -= 1
        result = op(*args, **kwargs)
        for tensor in [result] if isinstance(result, Tensor) else tensors_in(result):
            self.track(tensor, op)
        if count := flop_registry.get(op.overloadpacket):
            self.blocks[-1].is_product = True
            operands = args[:2] if op is aten.bmm.dtype else args
            self.flops += count(*operands, **kwargs, out_val=result) * (self.phase == "passes")
        if op in (_FLASH_BACKWARD, _EFFICIENT_BACKWARD):
            buffer = self._allocate(_attention_buffer(op, args[1]), True)
            buffer.died = buffer.born + 1
        if node is not None and not self._depth and self._forward_since is None:
            self._note_gradient(node, op, args, result)
        return result

    def track(self, tensor: Tensor, op: Any) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._live and tensor.device.type != "meta":
            self._live[id(storage)] = self._allocate(storage.nbytes(), tensor.device == DEVICE)
            weakref.finalize(storage, self._free, id(storage))

    def _allocate(self, size: int, on_device: bool) -> Allocation:
        phase = self.phase
        if phase == "passes":
            phase = "forward" if torch._C._current_autograd_node() is None else "backward"
        size = -(-size // self.alignment) * self.alignment
        self.blocks.append(Allocation(size, len(self.blocks), phase, on_device))
        return self.blocks[-1]

    def _free(self, key: int) -> None:
        self._live.pop(key).died = len(self.blocks)

    def _note_direction(self, node: Any) -> None:
        """Activations are what a forward pass, or a recomputation, leaves to the backward pass."""
        if node is None or torch._C._autograd._top_saved_tensors_default_hooks(True):
            if self._forward_since is None and self.phase == "passes":
                self._forward_since = len(self.blocks)
        elif self._forward_since is not None:
            self.mark_remaining("activations", self._forward_since)
            self._forward_since = None
        if self.phase != "passes":
            self._forward_since = None

    def _note_gradient(self, node: Any, op: Any, args: Any, result: Any) -> None:
        if node.name() == "torch::autograd::AccumulateGrad":
            self.mark("gradients", (args, result))
        elif op is aten._to_copy.default and args[0].device != DEVICE == result.device:
            self.mark("activations", result)  # back from the host
        elif op is aten.add.Tensor and all(isinstance(x, Tensor) for x in args[:2]):
            total, *terms = map(self.block_of, (result, *args[:2]))
            if total and all(term and term.size == total.size for term in terms):
                total.terms = tuple(filter(None, terms))

    def _collective(self, op: Any, args: Any) -> Any:
        name = op.overloadpacket.__name__
        if name in _COLLECTIVES:
            kind, whole = _COLLECTIVES[name]
            group = next(x for x in args if isinstance(x, torch.ScriptObject))
            size = sum(x.numel() * x.element_size() for x in tensors_in(args[whole]))
            self.send(kind, size, ProcessGroup.unbox(group).size())
        work = FakeWork().boxed()
        return work if len(op._schema.returns) == 1 else (args[0], work)

    def send(self, collective: str, size: int, ranks: int) -> None:
        """Count a collective over a whole tensor of `size` bytes."""
        if ranks > 1:
            rounds = 2 if collective == "all_reduce" else 1
            self.sent[collective] += rounds * size * (ranks - 1) // ranks
