import os
import subprocess
import sys

import pytest
import torch

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.inference import onnx_model
from dragon_exp.inference.onnx_model import OnnxModel
from dragon_exp.runs.stored import find_stored
from tests.inference.export.support import (
    LIVELY,
    PROMPT,
    exported,
    refusal,
    require_webgpu,
    run_of,
)
from tests.support import ROOT
from tests.test_docs import blocks


@pytest.fixture(scope="module")
def file(export_lab):
    return exported(export_lab, "stock", "onnx")


@pytest.fixture(params=["cpu", "webgpu"])
def device(request):
    if request.param == "webgpu":
        require_webgpu()
    return request.param


@torch.no_grad()
@pytest.mark.parametrize("position", [0, 100_000, 2**30 + 12_345])
def test_the_step_is_exact_at_any_position_and_keeps_its_state_on_the_device(
    export_lab, file, device, position
):
    ours, theirs = (
        dragon_exp.load(run_of(export_lab, "stock").path).model,
        OnnxModel(file.read_bytes(), device),
    )
    tokens = torch.randint(256, (3, 6), generator=torch.Generator().manual_seed(0))
    found = []
    for model in (ours, theirs):
        _, state = model.advance(tokens[:, :3], model.initial_state(3))
        logits, state = model.advance(tokens[:, 3:], state._replace(position=position))
        found.append(logits)
    torch.testing.assert_close(*found, rtol=0, atol=1e-4)
    assert {layer.device_name() for layer in state.layers} == {device}


def test_generate_writes_what_torch_does(export_lab, file, device, tmp_path, command):
    (prompts := tmp_path / "prompts.txt").write_text(f"{PROMPT}\na\nhatch\n", encoding="utf-8")
    words = ["--prompts", prompts, "--tokens", 12, "--window", 16, "--top-k", 5, "--batch-size", 2]
    backend = ["--backend", "onnx" if device == "cpu" else "webgpu"]
    expected = command("generate", run_of(export_lab, "stock").path, *words)
    assert command("generate", file, *words, *backend) == expected


@pytest.mark.slow
def test_generate_exports_a_run_by_itself(export_lab, device, command):
    words = ["generate", run_of(export_lab, "alibi").path, "--tokens", 12, "--samples", 2]
    assert command(*words, "--backend", "onnx" if device == "cpu" else "webgpu") == command(*words)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it hides Vulkan's drivers")
def test_without_a_driver_webgpu_does_not_fall_back(file):
    pytest.importorskip("onnxruntime_ep_webgpu")
    # The plug-in then lists a device, as for a GPU that has no driver.
    hidden = {"VK_DRIVER_FILES": os.devnull, "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    words = [sys.executable, "-m", "dragon_exp", "generate", file, "--backend", "webgpu"]
    done = subprocess.run(words, cwd=ROOT, env=os.environ | hidden, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "WebGPU finds no adapter" in done.stderr


def test_without_an_adapter_webgpu_says_so(file, monkeypatch, capsys):
    pytest.importorskip("onnxruntime_ep_webgpu")
    monkeypatch.setattr(onnx_model, "_webgpu_devices", list)
    assert "WebGPU finds no adapter" in refusal(capsys, "generate", file, "--backend", "webgpu")


def test_the_manuals_example(export_lab, file):
    example = blocks("docs/export.md", "python")[1].replace('"first.onnx"', repr(str(file)))
    exec(example, found := {})
    trained = dragon_exp.load(run_of(export_lab, "stock").path)
    text = trained.generate("The ", len(found["text"]) - 4, temperature=0)
    assert trained.tokenizer.decode(found["text"]) == "The " + text


def test_the_file_has_the_config_and_no_path_of_the_source(export_lab, file):
    stored, run = find_stored(file), find_stored(run_of(export_lab, "stock").path)
    assert (stored.step, stored.config.model) == (run.step, run.config.model)
    assert b".py" not in file.read_bytes()


def test_what_onnx_cannot_do_is_refused_by_name(export_lab, file, tmp_path, capsys):
    out = tmp_path / "out.onnx"
    for case, named in (("gpt", "a GPT has none"), ("activations", "model.quant.activations")):
        run = run_of(export_lab, case).path
        assert named in refusal(capsys, "export", run, "--format", "onnx", "--out", out)
        assert named in refusal(capsys, "generate", run, "--backend", "onnx")
    assert not any(tmp_path.iterdir())
    for words in (["eval"], ["generate"], ["export", "--out", out]):
        assert "--backend onnx" in refusal(capsys, *words, file)
    assert "--device" in refusal(capsys, "generate", file, "--backend", "onnx", "--device", "cpu")
    out.write_bytes(file.read_bytes()[:999])
    assert "is damaged" in refusal(capsys, "generate", out, "--backend", "onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ("2 if v.sum() < 1e9 else 1", "torch cannot trace Odd with LinearMixer"),
        ("1 + torch.onnx.is_in_onnx_export()", "Odd with LinearMixer gives other logits"),
    ],
)
def test_own_code_that_the_trace_cannot_follow_is_refused(lab, monkeypatch, capsys, scale, message):
    name = f"odd_{len(scale)}"
    (lab.folder / f"{name}.py").write_text(
        "import torch, dragon_exp\nclass Odd(dragon_exp.Dragon):\n"
        f"    def write(self, v):\n        return super().write(v) * ({scale})"
    )
    monkeypatch.syspath_prepend(lab.folder)
    run, out = lab.train(*LIVELY, f"model._target_={name}.Odd"), lab.folder / "out"
    words = ["export", str(run.path), "--format", "onnx", "--out", str(out), "--trust-code"]
    assert main(words) == 2 and message in capsys.readouterr().err and not out.exists()
