"""A model's step for one token, as an ONNX graph. torch traces the layer as it is written.

The inputs are `token` and the state, which starts at zero. The outputs are `logits`, and for each
input NAME of the state, `next.NAME`. WebGPU has no fp64 and little int64, so the graph has neither.
"""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

from dragon_exp.inference.onnx_model import LOGITS, NEXT, POSITION, ROWS, TOKEN
from dragon_exp.models.contracts import State
from dragon_exp.models.dragon.layer import rotation_at
from dragon_exp.models.dragon.stack import Stack

OPSET = 20
_BITS = 31  # of a position


class Rotation(nn.Module):
    """`rotation_at` for one token, as exact in fp32 at position 2^30 as at position 1.

    A phase is the sum of the phases of the position's bits. Each of those is counted in turns, and
    split into a coarse part, whose sum fp32 holds exactly, and the small rest.
    """

    def __init__(self, head_size: int, base: float) -> None:
        super().__init__()
        like = torch.empty(0, dtype=torch.float64)
        cos, sin = rotation_at(1, 1, range(head_size), head_size, base, like)
        powers = 2 ** torch.arange(_BITS)[:, None]
        turns = sin.atan2(cos) / math.tau * powers % 1
        coarse = (turns * 2**16).round() / 2**16
        self.powers = nn.Buffer(powers.int())
        self.coarse, self.fine = nn.Buffer(coarse.float()), nn.Buffer((turns - coarse).float())

    def forward(self, position: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        shifted = _whole_quotient(position, self.powers)
        bits = (shifted - 2 * _whole_quotient(shifted, torch.full_like(self.powers, 2))).float()
        coarse, fine = ((bits * part).sum(0, keepdim=True) for part in (self.coarse, self.fine))
        angles = (coarse - (coarse + 0.5).floor() + fine) * math.tau
        return angles.cos(), angles.sin()


def _whole_quotient(a: Tensor, b: Tensor) -> Tensor:
    """ONNX's division of integers. torch's own is translated into operators that WebGPU lacks."""
    return torch.onnx.ops.symbolic("Div", (a, b), dtype=b.dtype, shape=b.shape, version=OPSET)


class Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, position: Tensor, layers: list[Tensor]) -> tuple[Tensor, ...]:
        logits, state = self.model.advance(token[:, None], State(tuple(layers), position))
        return logits[:, 0], state.position, *state.layers


def trace_step(model: Any) -> Any:
    """The ModelProto of a `Stateful` model on the CPU. Its rows may be any number."""
    layers, rows = list(model.initial_state(2).layers), {0: torch.export.Dim.DYNAMIC}
    names = [POSITION, *_state_names(model, len(layers))]
    token, position = torch.zeros(2, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    with torch.no_grad(), _as_written(model), _quietly():
        program = torch.onnx.export(
            Step(model).eval(),
            (token, position, [x.clone() for x in layers]),
            input_names=[TOKEN, *names],
            output_names=[LOGITS, *(NEXT + name for name in names)],
            dynamic_shapes=(rows, None, [rows] * len(layers)),
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.einsum.default: _einsum},
            verbose=False,
        )
    assert program is not None
    graph: Any = program.model.graph
    for value in (*graph.inputs, *graph.outputs):
        if not value.name.endswith(POSITION):
            value.shape = type(value.shape)([ROWS, *value.shape[1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with paths of this machine
    return program.model_proto


def _state_names(model: Any, count: int) -> list[str]:
    if not isinstance(model, Stack):
        return [f"state.{index}" for index in range(count)]
    return [f"layer{i}.{name}" for i, layer in enumerate(model.state_shapes()) for name in layer]


@contextmanager
def _as_written(model: Any) -> Iterator[None]:
    if not isinstance(model, Stack):
        yield
        return
    executor, model.executor = model.executor, "recurrent"
    model.other_rotation = Rotation(model.head_size, model.options.rope_base)
    try:
        with model.constant_weights():  # so a quantized matrix is stored with its rounded values
            yield
    finally:
        model.executor, model.other_rotation = executor, None


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own internals, such as that torchvision is not installed."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _einsum(equation: str, tensors: Sequence[Any], path: Sequence[int] | None = None) -> Any:
    """The layer's two products as MatMul, since ONNX's Einsum does not broadcast the heads."""
    if equation == "btd,hdn->bhtn":
        head_axis: Any = op.Constant(value_ints=[1])
        return op.MatMul(op.Unsqueeze(tensors[0], head_axis), tensors[1])
    if equation == "bhtd,hdn->bhtn":
        return op.MatMul(*tensors)
    return op.Einsum(*tensors, equation=equation)
