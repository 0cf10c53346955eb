import pytest
import torch

from dragon_exp.models.build import build_model
from dragon_exp.models.config import GptConfig
from dragon_exp.models.dragon import deferred
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.tasks.lm import contexts
from dragon_exp.tasks.lm.generation import Sampling, generate
from dragon_exp.tasks.lm.likelihood import Scorer
from tests.support import DEVICES

SMALL = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_neurons": 64}
PROMPTS = torch.randint(50, (3, 11), generator=torch.Generator().manual_seed(0))


def lively(config, device):
    model = build_model(config, 50, 0).to(device).eval()
    for parameter in model.parameters():
        parameter.data *= 10
    return model


def by_whole_passes(model, count, sampling, visible):
    """`visible` says how many of the tokens so far the model sees."""
    tokens, generator = PROMPTS, torch.Generator().manual_seed(sampling.seed)
    for _ in range(count):
        logits = model(tokens[:, -visible(tokens.shape[1]) :])[:, -1]
        tokens = torch.cat(
            [tokens, sampling.pick(logits, torch.rand(3, 1, generator=generator))], 1
        )
    return tokens[:, 11:]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(0.9, top_k=9, top_p=0.9, seed=4)])
@pytest.mark.parametrize(
    ("config", "window", "visible"),
    [
        (DragonConfig(**SMALL, decay="alibi"), None, lambda n: n),
        (DragonConfig(**SMALL), 16, lambda n: n if n <= 16 else 8 + (n - 17) % 9),
        (DragonConfig(**SMALL, mixer="gated", shifted_heads=1), None, lambda n: n),
        (DragonConfig(**SMALL, mixer="delta", shifted_heads=1), None, lambda n: n),
        (GptConfig(**SMALL), 8, lambda n: 8),
    ],
    ids=["state", "windowed state", "gated and shifted", "delta", "no state"],
)
@pytest.mark.parametrize("defers", [False, True])
def test_generation_equals_whole_passes(
    config, window, visible, sampling, device, defers, monkeypatch
):
    monkeypatch.setattr(deferred, "LEAST_STATE", 0 if defers else 2**62)
    monkeypatch.setattr(contexts, "PREFILL", 4)
    chunks = generate(lively(config, device), PROMPTS.to(device), 70, sampling, window)
    expected = by_whole_passes(lively(config, "cpu"), 70, sampling, visible)
    assert torch.cat(list(chunks), 1).tolist() == expected.tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_a_kept_context_reads_on_from_its_deferred_writes(device, monkeypatch):
    monkeypatch.setattr(deferred, "LEAST_STATE", 0)
    model = lively(DragonConfig(**SMALL, decay="alibi", shifted_heads=1), device)
    assert model.deferred_writes(model.initial_state(3))
    kept, text = contexts.new_context(model, 3, torch.device(device)), PROMPTS.to(device)
    for _ in range(3):
        found = torch.cat(list(generate(model, text, 5, Sampling(0), kept=kept)), 1)
        text = torch.cat([text, found.to(device)], 1)
        assert found.equal(model(text[:, :-1])[:, -5:].argmax(-1).cpu())
        text = torch.cat([text, text[:, :4]], 1)


def test_cudnn_attention_is_off_only_while_a_model_reads_varying_lengths():
    model, seen = lively(GptConfig(**SMALL), "cpu"), []
    is_on = torch.backends.cuda.cudnn_sdp_enabled
    model.register_forward_hook(lambda *_: seen.append(is_on()))
    assert [is_on() for _ in generate(model, PROMPTS, 2, Sampling())] == [True, True]
    Scorer(model, 50, None).score([([1, 2], [3])])
    assert seen == [False] * 3 and is_on()


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(), [0.1, 0.4, 0, 0.3, 0.2]),
        (Sampling(0), [0, 1, 0, 0, 0]),
        (Sampling(0.5), [1 / 30, 16 / 30, 0, 9 / 30, 4 / 30]),
        (Sampling(top_k=2), [0, 4 / 7, 0, 3 / 7, 0]),
        (Sampling(top_k=99), [0.1, 0.4, 0, 0.3, 0.2]),
        (Sampling(top_p=0.75), [0, 4 / 9, 0, 3 / 9, 2 / 9]),
        (Sampling(top_p=0.01), [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_picked_with_their_probabilities(sampling, shares):
    logits = torch.tensor([0.1, 0.4, 0, 0.3, 0.2]).log().expand(3000, -1)
    picked = sampling.pick(logits, torch.arange(3000)[:, None] / 3000)
    assert (picked.flatten().bincount(minlength=5) / 3000).tolist() == pytest.approx(
        shares, abs=1e-3
    )
