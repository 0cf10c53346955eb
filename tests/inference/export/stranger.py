"""Uses exports as someone without dragon_exp would: `stranger.py JOBS.json`.

It adds the logits and the greedy text to each job, and writes the file again.
"""

import json
import sys
from pathlib import Path

sys.modules["dragon_exp"] = None  # importing it now fails

import numpy as np  # noqa: E402
import onnxruntime as ort  # noqa: E402
import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402


def with_transformers(job):
    tokenizer = AutoTokenizer.from_pretrained(job["path"], trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(job["path"], trust_remote_code=True)
    inputs = tokenizer(job["prompt"], return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=job["tokens"], do_sample=False)
    with torch.no_grad():
        logits = model(**inputs).logits[0]
    return logits.tolist(), tokenizer.decode(output[0, len(logits) :])


def with_onnxruntime(job):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("rows", 1)
    if job["runtime"] == "webgpu":
        import onnxruntime_ep_webgpu as plugin

        if not (devices := [x for x in ort.get_ep_devices() if x.ep_name == plugin.get_ep_name()]):
            ort.register_execution_provider_library("webgpu", plugin.get_library_path())
            return with_onnxruntime(job)
        options.add_provider_for_devices(devices[:1], {})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort.InferenceSession(job["path"], options, enable_fallback=False)
    kinds = {"tensor(float)": np.float32, "tensor(int32)": np.int32}
    state = {x.name: np.zeros(x.shape, kinds[x.type]) for x in session.get_inputs()[1:]}
    tokens, logits = list(job["prompt"].encode()), []
    length = len(tokens)
    while len(tokens) < length + job["tokens"]:
        token = np.array([tokens[len(logits)]], np.int32)
        output, *after = session.run(None, {"token": token, **state})
        state = dict(zip(state, after, strict=True))
        logits.append(output[0].tolist())
        if len(logits) >= length:
            tokens.append(int(output.argmax()))
    return logits[:length], bytes(tokens[length:]).decode(errors="replace")


file = Path(sys.argv[1])
jobs = json.loads(file.read_text())
for job in jobs.values():
    run = with_transformers if job["runtime"] == "transformers" else with_onnxruntime
    job["logits"], job["text"] = run(job)
file.write_text(json.dumps(jobs))
