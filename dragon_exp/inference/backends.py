"""`generate --backend`: run a model with torch, or its ONNX step on the CPU or on WebGPU."""

from dragon_exp.data.reading.tokenizers import stored_tokenizer
from dragon_exp.errors import UsageError, require_extra
from dragon_exp.inference.export import check_exportable
from dragon_exp.inference.trained import Trained, open_trained
from dragon_exp.runs.stored import StoredModel

TOLERANCE = 1e-2  # WebGPU lets a sine be off by 5e-4


def open_on(backend: str, stored: StoredModel, device: str, trust_code: bool) -> Trained:
    if backend == "torch":
        return open_trained(stored, device, trust_code)
    if device != "auto":
        raise UsageError(f"--device is for --backend torch, and not for {backend}. Remove one.")
    check_exportable(stored, "onnx", f"--backend {backend}")
    if backend == "webgpu":
        require_extra("--backend webgpu", "onnxruntime_ep_webgpu", "webgpu")
    from dragon_exp.inference.onnx_model import OnnxModel, difference, require_adapter

    if backend == "webgpu":
        require_adapter()  # before the export, which takes a while
    if stored.kind == "onnx":
        content = stored.path.read_bytes()
    else:
        from dragon_exp.inference.export.onnx_file import onnx_content

        content = onnx_content(stored, trust_code)
    model = OnnxModel(content, "cpu")
    if backend == "webgpu":
        on_cpu, model = model, OnnxModel(content, "webgpu")
        if not (off := difference(model, on_cpu, stored.vocab_size or 1)) <= TOLERANCE:
            raise UsageError(
                f"This GPU's WebGPU driver gives other logits than the CPU, by {off:.1%} of the "
                "largest. Update the driver, or use --backend torch or onnx."
            )
    return Trained(model, stored_tokenizer(stored), stored.config, stored.step, "fp32")
