"""The operators that a function runs, as a graph."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[dict[str, Any]] = []
        self.producers = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        reads, writes = (
            [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
            for tree in ((args, kwargs), result)
        )
        self.nodes.append(
            {
                "id": len(self.nodes),
                "op": str(op),
                "inputs": sorted({self.producers[x] for x in reads if x in self.producers}),
                "shapes": [list(x.shape) for x in writes],
            }
        )
        self.producers.update(dict.fromkeys(writes, len(self.nodes) - 1))
        return result


def trace_operators(function: Callable[[], object]) -> list[dict[str, Any]]:
    """Each operator that `function` runs: its id, its inputs' producers, its output shapes."""
    with _Recorder() as recorder:
        function()
    return recorder.nodes
