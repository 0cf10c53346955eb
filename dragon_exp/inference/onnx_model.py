"""Runs the file of `export --format onnx` with onnxruntime, on the CPU or on WebGPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from dragon_exp.errors import UsageError
from dragon_exp.models.contracts import State, Stateful

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import
import onnxruntime as ort

Device = Literal["cpu", "webgpu"]
ROWS, TOKEN, POSITION, LOGITS, NEXT = "rows", "token", "position", "logits", "next."
_NO_ADAPTER = (
    "WebGPU finds no adapter. It needs a GPU with a Vulkan, Metal or Direct3D 12 driver, "
    "and on Linux libvulkan.so.1. Install those, or use --backend torch or onnx."
)
_FATAL = 4  # the log level at which errors are only raised, and not printed too


class OnnxModel(nn.Module):
    """Offers `Stateful`. After the first token, a state's layers are values on the device."""

    def __init__(self, content: bytes, device: Device) -> None:
        super().__init__()
        self.content, self.device = content, device
        self.host = nn.Parameter(torch.empty(0))  # generation puts tokens where the parameters are
        self._sessions: dict[int, Any] = {}

    def initial_state(self, rows: int) -> State:
        session = next(iter(self._sessions.values()), None) or self._session(rows)
        return State(tuple(torch.zeros(rows, *x.shape[1:]) for x in _layers(session)), 0)

    def advance(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        session, logits = self._session(len(tokens)), []
        names, position = [x.name for x in _layers(session)], int(state.position)
        layers: Any = [
            ort.OrtValue.ortvalue_from_numpy(x.numpy()) if isinstance(x, Tensor) else x
            for x in state.layers
        ]
        with self._explaining():
            for token in tokens.T.int().contiguous().numpy():
                binding = session.io_binding()
                binding.bind_cpu_input(TOKEN, token)
                binding.bind_cpu_input(POSITION, at := np.array([position], np.int32))
                binding.bind_output(LOGITS)
                for name, layer in zip(names, layers, strict=True):
                    binding.bind_ortvalue_input(name, layer)
                    binding.bind_output(NEXT + name, self.device)
                session.run_with_iobinding(binding)
                (output, *layers), position = binding.get_outputs(), int(at[0]) + 1
                logits.append(torch.tensor(output.numpy()))
        return torch.stack(logits, 1), State(tuple(layers), position)

    def _session(self, rows: int) -> Any:
        """With a fixed number of rows, no arithmetic on shapes is left that needs the CPU."""
        if rows not in self._sessions:
            options = ort.SessionOptions()
            options.log_severity_level = _FATAL
            options.add_free_dimension_override_by_name(ROWS, rows)
            if self.device == "webgpu":
                options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
                options.add_provider_for_devices([_webgpu_device()], {})
            with self._explaining():
                session = ort.InferenceSession(self.content, options, enable_fallback=False)
            self._sessions = {rows: session}  # each holds a copy of the weights
        return self._sessions[rows]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's errors share no base class
            reason = " ".join(str(error).split()).rstrip(".")[-300:]  # the cause comes last
            if "Failed to get a WebGPU adapter" in reason:  # a GPU is listed, and has no driver
                raise UsageError(_NO_ADAPTER) from None
            raise UsageError(
                f"onnxruntime cannot run this model on {self.device}: {reason}. Generate from its "
                "run, with --backend torch."
            ) from None


def _layers(session: Any) -> list[Any]:
    return [x for x in session.get_inputs() if x.name not in (TOKEN, POSITION)]


@cache
def _webgpu_devices() -> list[Any]:
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [each for each in ort.get_ep_devices() if each.ep_name == plugin.get_ep_name()]


def _webgpu_device() -> Any:
    if not (devices := _webgpu_devices()):
        raise UsageError(_NO_ADAPTER)
    return devices[0]


def require_adapter() -> None:
    """Only opening a session shows whether a GPU has a driver, so this opens a tiny one."""
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    graph = onnx.parser.parse_model(header + "g (float[rows] x) => (float[rows] y) {y = Relu(x)}")
    OnnxModel(graph.SerializeToString(), "webgpu").initial_state(1)


@torch.no_grad()
def difference(model: Stateful, reference: Stateful, vocab_size: int) -> float:
    """The largest difference of logits on a few tokens, as a share of the largest logit."""
    tokens = torch.randint(vocab_size, (1, 6), generator=torch.Generator().manual_seed(0))
    found = []
    for each in (model, reference):
        early, state = each.advance(tokens[:, :3], each.initial_state(1))
        late, _ = each.advance(tokens[:, 3:], state._replace(position=1000))
        found.append(torch.cat([early, late], 1))
    return float((found[0] - found[1]).abs().max() / found[1].abs().max().clamp(min=1e-30))
