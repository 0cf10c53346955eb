"""`trainer.compile=auto`."""

import pytest
import torch
from torch._dynamo.utils import counters

from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.kernels.triton.gpu import H100, assuming
from dragon_exp.models import gpt
from dragon_exp.step import compiling
from dragon_exp.training import fit
from tests.support import FREEZING, assert_identical, assert_same_result, needs_gpu

GPT = "model=gpt_tiny"
LONG = [GPT, "trainer.accelerator=cuda", "trainer.max_steps=30000000"]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], True),
        (["parallel=fsdp", "parallel.devices=1"], True),
        (["parallel=fsdp", "parallel.devices=2"], False),  # each rank has half the tokens
        (["trainer.max_steps=1000"], False),
        (["trainer.compile=false"], False),
        (["trainer.accelerator=cpu"], False),
        (["memory.offload=activations"], False),
        (["parallel=deepspeed_zero", "parallel.devices=1"], False),
        (["model=dragon_tiny"], False),
    ],
)
def test_only_a_gpts_long_run_on_a_gpu_is_compiled(lab, more, expected):
    config = lab.config(*LONG, *more)
    with assuming(H100):
        layout = resolve_layout(config, Machine(gpus=2, bf16=True))
        assert compiling.compiles_layers(config, layout) is expected


@pytest.mark.slow
def test_all_blocks_share_one_graph_and_give_the_same_result(lab, shared_lab, monkeypatch):
    reference = shared_lab.reference(GPT)
    monkeypatch.setattr(fit, "compiles_layers", lambda *_: True)
    counters.clear()
    assert_same_result(lab.train(GPT, "memory.recompute_every=2"), reference)
    assert counters["stats"]["unique_graphs"] == 1
    torch.compiler.reset()


@needs_gpu
@pytest.mark.parametrize("more", [[], FREEZING], ids=str)
def test_compiled_blocks_on_a_gpu(lab, shared_lab, monkeypatch, more):
    monkeypatch.setattr(compiling, "LEAST_STREAM_VALUES", 1)
    keys = [GPT, *more, "trainer.accelerator=cuda", "trainer.precision=fp32"]
    lab.train(*keys, "trainer.stop_at=5")
    run = lab.train(*keys)
    assert run.read("spec.json")["kernel"]["compiled_layers"]
    assert_identical(run, lab.train(*keys, name="whole"))
    assert_same_result(run, shared_lab.reference(GPT, *more))


def test_the_compiled_form_of_a_block_gives_the_plain_one():
    torch.manual_seed(0)
    block, x = gpt.Block(0, 24, 3, 32, 0.0), torch.randn(2, 7, 24)

    def results(*turns):
        out = block._compute(x, None, 0, None, *turns)
        return out, *torch.autograd.grad(out.square().sum(), list(block.parameters()))

    turns = gpt._turns(7, 8, x.device)
    torch.testing.assert_close(results(turns), results())
    block.key.register_forward_hook(lambda _, __, k: 2 * k)
    torch.testing.assert_close(results(turns), results())
