"""`--format onnx`: the step for one token, with the run's config and tokenizer as metadata."""

import json
from typing import Any, cast

from dragon_exp.errors import UsageError
from dragon_exp.inference.export.onnx_step import trace_step
from dragon_exp.inference.onnx_model import OnnxModel, difference
from dragon_exp.inference.trained import open_trained
from dragon_exp.models.contracts import Stateful, offers, require_intact
from dragon_exp.models.hf.config_file import in_one_line
from dragon_exp.runs.stored import EXPORT_KEY, StoredModel

MOST_BYTES = 2 * 10**9  # of weights; protobuf's limit for a file is 2^31
TOLERANCE = 1e-3


def onnx_content(stored: StoredModel, trust_code: bool) -> bytes:
    """The file's bytes. They have run on the CPU, and have given the model's logits."""
    keys = stored.config.model
    if keys.quant and keys.quant.activations != "none":
        raise UsageError(
            "ONNX does not support model.quant.activations, since each runtime would round some "
            "activations the other way. Use export --format hf."
        )
    model: Any = open_trained(stored, "cpu", trust_code).model if keys.has_state else None
    require_intact(model, Stateful, "ONNX")
    if not offers(model, Stateful):
        raise UsageError(
            f"ONNX needs a state of a fixed size, and {keys.title} has none. Use export --format "
            "hf, or generate --backend torch."
        )
    if (size := sum(p.nbytes for p in cast(Any, model).parameters())) > MOST_BYTES:
        raise UsageError(
            f"An ONNX file holds at most {MOST_BYTES / 1e9:g} GB of weights, and this model has "
            f"{size / 1e9:.1f} GB. Use export --format hf."
        )
    mixer = getattr(model, "mixer", None)
    what = type(model).__name__ + (f" with {type(mixer).__name__}" if mixer else "")
    try:
        graph = trace_step(model)
    except Exception as error:  # the exporter wraps whatever a user's code raises
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"torch cannot trace {what} for ONNX: {in_one_line(cause)}. Use export --format hf."
        ) from error
    graph.metadata_props.add(key=EXPORT_KEY, value=json.dumps(stored.header()))
    content: bytes = graph.SerializeToString()
    off = difference(OnnxModel(content, "cpu"), model, stored.vocab_size or 1)
    if not off <= TOLERANCE:
        raise UsageError(
            f"As ONNX, {what} gives other logits, by {off:.1%} of the largest. Its code may keep "
            "something outside its state. Use export --format hf."
        )
    return content
