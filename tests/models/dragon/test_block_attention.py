"""Block attention against the plain model, and against its formula written out."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.kernels.dropout import row_keys
from dragon_exp.models.build import build_model
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.parallel.pipeline.base import cut_stages
from dragon_exp.parallel.pipeline.summaries import SummaryCache, held_counts
from dragon_exp.step.recompute import recompute, run_stages
from dragon_exp.tasks.lm.generation import Sampling, generate
from tests.support import DEVICES, assert_identical, assert_same_result, needs_gpu

BLOCKS = "model.residual=block_attention"
SMALL = {"n_layer": 5, "n_embd": 16, "n_head": 2, "n_neurons": 32, "decay": "alibi"}
TOKENS = torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(0))


def dragon(**keys):
    return build_model(DragonConfig(**SMALL | keys), 50, 0)


def moved(**keys):
    """A model whose block attention is far from its start."""
    model, generator = dragon(residual="block_attention", **keys), torch.Generator().manual_seed(1)
    for parameter in model.residual.parameters():
        parameter.data += 0.4 * torch.randn(parameter.shape, generator=generator)
    model.residual.gate.data.fill_(0.7)
    return model


def written_out(model, per_block, heads):
    """The whole history is kept, and each layer makes its candidates anew, a head at a time."""
    plain, p = dragon(n_layer=1, executor="dense").double(), model.residual
    (_, layer, _), size = plain.stages(), 16 // heads
    for name in ("encoder", "encoder_v", "decoder"):
        setattr(plain, name, getattr(model, name))
    v = F.layer_norm(model.embed.weight[TOKENS], [16])
    history = [v]
    for _ in range(model.n_layer):
        blocks = [history[i : i + per_block] for i in range(0, len(history), per_block)]
        candidates = []
        for block in blocks:
            candidates += [sum(block) / per_block @ p.summary] if len(block) == per_block else block
        parts = []
        for head in range(heads):
            own, shares = slice(head * size, (head + 1) * size), []
            for k, c in enumerate(candidates):
                key = c @ p.key[:, own]
                key = key / (key.square().mean(-1, keepdim=True) + 1e-5).sqrt()
                score = key @ p.query[head] / size**0.5 - 2 * (len(candidates) - 1 - k)
                shares.append(score.exp()[..., None])
            total = sum(w * (c @ p.value[:, own]) for w, c in zip(shares, candidates, strict=True))
            parts.append(total / sum(shares))
        mixed = v + p.gate.tanh() * (torch.cat(parts, -1) @ p.out - v)
        v = layer.run(mixed, None)
        history.append(v - mixed)
    return v @ model.lm_head


@pytest.mark.parametrize("precision", [None, torch.bfloat16])
def test_at_the_start_it_is_the_plain_model_and_only_the_gate_has_a_gradient(precision):
    plain, blocks = dragon(dropout=0.2), dragon(dropout=0.2, residual="block_attention")
    logits = []
    for model in (plain, blocks):
        model.row_keys = row_keys(0, 0, range(2))
        with torch.autocast("cpu", precision, enabled=precision is not None):
            logits.append(model(TOKENS))
        logits[-1].float().square().sum().backward()
    assert logits[0].equal(logits[1])
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(blocks.get_parameter(name).grad, parameter.grad)
    assert [name for name, p in blocks.residual.named_parameters() if p.grad.any()] == ["gate"]


@settings(max_examples=15)
@given(
    per_block=st.integers(1, 5),
    heads=st.sampled_from([1, 4, 8]),
    executor=st.sampled_from(["dense", "recurrent", "chunked"]),
    every=st.integers(0, 3),
    lean=st.booleans(),
)
def test_logits_and_gradients_are_the_formulas(per_block, heads, executor, every, lean):
    model = moved(layers_per_block=per_block, residual_heads=heads, executor=executor).double()
    model.lean = lean
    if every:
        recompute(model, every)
    ours, theirs = model(TOKENS), written_out(model, per_block, heads)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(x.sin().sum(), model.parameters()) for x in (ours, theirs)]
    torch.testing.assert_close(*gradients)


@settings(max_examples=15)
@given(per_block=st.integers(1, 4), shape=st.sampled_from([(2, 1), (2, 2), (2, 3), (2, 4), (3, 3)]))
def test_spans_joined_by_the_cache_give_the_whole_models_gradients(per_block, shape):
    model, (ranks, virtual) = moved(n_layer=9, layers_per_block=per_block).double(), shape
    expected = torch.autograd.grad(model(TOKENS).sin().sum(), model.parameters())
    spans = cut_stages(9, ranks * virtual)
    cache = SummaryCache(held_counts(model, spans, ranks), ranks)
    x, links = TOKENS, []
    for index, span in enumerate(spans):
        out = run_stages(model, span, cache.complete(index, 0, x), TOKENS, 0)
        if span != spans[-1]:
            message = cache.shorten(index, 0, out)
            x = message.detach().requires_grad_()
            links.append((message, x))
    out.sin().sum().backward()
    for message, x in reversed(links):
        message.backward(x.grad)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))


@pytest.mark.parametrize("device", DEVICES)
def test_state_carries_a_text_across_windows_and_tokens(device):
    model, tokens = moved().to(device).eval(), TOKENS.to(device)
    first, state = model.advance(tokens[:, :3], model.initial_state(2))
    second, _ = model.advance(tokens[:, 3:], state)
    torch.testing.assert_close(torch.cat([first, second], 1), model(tokens), rtol=1e-3, atol=1e-4)
    written = torch.cat(list(generate(model, tokens, 6, Sampling(0))), 1).to(device)
    assert model(torch.cat([tokens, written], 1))[:, 6:-1].argmax(-1).equal(written)


def test_a_run_resumes_exactly_and_exports_but_not_as_the_authors_model(lab, capsys):
    short = [BLOCKS, "trainer.max_steps=4"]
    whole = lab.train(*short, name="whole")
    lab.train(*short, "trainer.stop_at=2", "trainer.capture=true")
    assert_identical(lab.train(*short), whole)
    out = lab.folder / "weights"
    assert main(["export", str(whole.path), "--out", str(out), "--format", "bdh"]) == 2
    assert "model.residual=block_attention" in capsys.readouterr().err
    assert main(["export", str(whole.path), "--out", str(out)]) == 0
    assert dragon_exp.load(out).model.residual.gate == whole.tensors()["residual.gate"] != 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.layers_per_block=3"], "needs model.residual=block_attention"),
        (["model.residual_heads=2"], "needs model.residual=block_attention"),
        ([BLOCKS, "model.residual_heads=3"], "multiple of model.residual_heads"),
        ([BLOCKS, "model.layers_per_block=5"], r"Lower it to model.n_layer \(4\)"),
        ([BLOCKS, "model=gpt_tiny"], "model.residual does not apply"),
    ],
)
def test_keys_that_could_not_act_are_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        dragon_exp.compose(overrides)


@needs_gpu
@pytest.mark.parametrize("more", [[], ["trainer.compile=true"]], ids=str)
def test_the_fused_captured_step_gives_the_cpus_result(lab, shared_lab, more):
    run = lab.train(BLOCKS, "trainer.accelerator=cuda", "trainer.precision=fp32", *more)
    assert run.read("spec.json")["kernel"]["capture"] == "cuda_graph"
    assert_same_result(run, shared_lab.reference(BLOCKS))
