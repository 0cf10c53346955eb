import pytest
import tokenizers
import torch

from dragon_exp.data.reading.tokenizers import HuggingFaceTokenizer
from dragon_exp.models.build import build_model
from dragon_exp.models.config import GptConfig
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.tasks.gdpo import rollouts
from dragon_exp.tasks.gdpo.rollouts import sample_answers
from tests.support import DEVICES

SMALL = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_neurons": 64}
PIECES = ["a", "b", "c", "ab", "a;", ";", ";b", "é"]
PROMPTS = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [7, 0, 7], [1, 2, 3, 0, 0, 6, 2, 1, 1], [2, 2, 2]]
DRAWS = torch.rand(5, 7, generator=torch.Generator().manual_seed(1))


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(dict(map(reversed, enumerate(PIECES))), []))
    inner.decoder = tokenizers.decoders.Fuse()
    return HuggingFaceTokenizer(inner)


def lively(config, vocab_size=11):
    """It has more logits than the tokenizer has tokens, as a padded vocabulary does."""
    model = build_model(config, vocab_size, 0).eval()
    for parameter in model.parameters():
        parameter.data *= 5
    return model


def alone(model, prompt, draws, stop):
    tokens, logps, text = [], [], ""
    for draw in draws:
        shares = (model(torch.tensor([prompt + tokens]))[0, -1, : len(PIECES)] / 0.7).softmax(0)
        tokens.append(int((shares.cumsum(0) < 1 - draw).sum()))
        logps.append(shares[tokens[-1]].log().item())
        text += PIECES[tokens[-1]]
        if stop and stop in text:
            return tokens, logps, text[: text.index(stop)], True
    return tokens, logps, text, False


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stop", [";", "ba", None])
@pytest.mark.parametrize(
    ("config", "lockstep"),
    [(DragonConfig(**SMALL, decay="alibi"), False), (GptConfig(**SMALL), False), (None, True)],
    ids=["state", "no state", "in step"],
)
def test_each_row_gets_the_answer_that_it_would_alone(config, lockstep, stop, device, monkeypatch):
    monkeypatch.setattr(rollouts, "PREFILL", 2)
    model = lively(config or DragonConfig(**SMALL))
    expected = [alone(model, *row, stop) for row in zip(PROMPTS, DRAWS, strict=True)]
    passes = []
    model.to(device).register_forward_hook(lambda *_: passes.append(1))
    answers = sample_answers(model, PROMPTS, DRAWS.to(device), 0.7, tokenizer(), stop, lockstep)
    for answer, (tokens, logps, *ending) in zip(answers, expected, strict=True):
        assert (answer.tokens, answer.text, answer.has_stopped) == (tokens, *ending)
        assert answer.logps == pytest.approx(logps, abs=2e-3 if device == "cuda" else 1e-4)
    assert any(answer.has_stopped for answer in answers) == bool(stop)
    longest = max(len(answer.tokens) for answer in answers)
    assert len(passes) == (7 if lockstep else longest if isinstance(config, GptConfig) else 0)
