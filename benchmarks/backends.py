"""Check WebGPU's logits, and time `generate` on each back end, for a Dragon with new weights.

python -m benchmarks.backends [--tokens N] [KEY=VALUE ...]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

import dragon_exp
from dragon_exp.checkpoint.tensors import save_tensors
from dragon_exp.inference.backends import open_on
from dragon_exp.inference.export import export
from dragon_exp.launch.check_config import check_config
from dragon_exp.models.build import build_model
from dragon_exp.runs.stored import EXPORT_KEY, StoredModel, find_stored


def new_model(overrides: list[str], path: Path) -> StoredModel:
    config = check_config(dragon_exp.compose([*overrides, "trainer.precision=fp32"]))
    header = StoredModel(path, "export", config, 0, 256, None, None).header()
    weights = build_model(config.model, 256, config.seed).state_dict()
    save_tensors(weights, path, {EXPORT_KEY: json.dumps(header)})
    return find_stored(path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--tokens", type=int, default=200, metavar="N")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        stored = new_model(options.overrides, Path(folder, "model.safetensors"))
        export(stored, file := Path(folder, "model.onnx"), "onnx", overwrite=False)
        reference, tokens = open_on("torch", stored, "cpu", False), torch.arange(65, 81)[None]
        logits, text = reference.model(tokens), reference.generate("A", 16, temperature=0)
        for backend in ("webgpu", "torch", "onnx"):
            source = stored if backend == "torch" else find_stored(file)
            trained = open_on(backend, source, "auto", False)
            model, device = trained.model, next(trained.model.parameters()).device
            found, _ = model.advance(tokens.to(device), model.initial_state(1))
            is_same = trained.generate("A", 16, temperature=0) == text  # this also warms up
            start = time.perf_counter()
            trained.generate("A", options.tokens, ignore_eos=True)
            rate = options.tokens / (time.perf_counter() - start)
            print(
                f"{backend}: {rate:,.1f} tokens a second. Against torch on the CPU, logits differ "
                f"by {(found.cpu() - logits).abs().max():.1e}, and the greedy text "
                f"{'is the same' if is_same else 'differs'}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
