"""Runs whose head is fused with the loss give what whole logits give."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

from dragon_exp import GPT, Dragon
from dragon_exp.kernels import head
from dragon_exp.tasks.lm import task
from tests.parallel.test_matrix import LAYOUTS
from tests.support import FREEZING, assert_same_result, needs_gpu

VOCAB = 1031
SLOW = pytest.mark.slow
MODELS = {"dragon": ["model.prenorm=true"], "gpt": ["model=gpt_tiny"]}


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """Bytes, and tokens that no text has."""
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<{i}>" for i in range(VOCAB - 256))]
    made = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    made.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return f"data.tokenizer={path}"


@pytest.fixture
def with_whole_logits(shared_lab, monkeypatch):
    def reference(*keys):
        with monkeypatch.context() as patch:
            patch.setattr(task, "LEAST_VOCABULARY", 2**31)
            return shared_lab.reference(*keys)

    return reference


QUICK = {("dragon", "tensor"), ("dragon", "gpipe"), ("gpt", "fsdp"), ("gpt", "zero 3")}


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param(model, layout, marks=[] if (model, layout) in QUICK else SLOW)
        for model in MODELS
        for layout in LAYOUTS
        if model == "dragon" or not layout.startswith(("tensor", "hybrid"))
    ],
)
def test_each_layout_under_masks(lab, tokenizer, with_whole_logits, model, layout):
    keys = [tokenizer, *MODELS[model]]
    run = lab.train(*keys, "data.micro_batch_size=2", *LAYOUTS[layout])
    assert_same_result(run, with_whole_logits(*keys))


@pytest.mark.parametrize(
    ("keys", "execution"),
    [
        ([*FREEZING, "groups.lm_head.freeze_until=3"], ["memory.recompute_every=1"]),
        (["model=gpt_tiny", "data.isolate_documents=true"], ["trainer.capture=true"]),
        (["task=lm_stream", "task.chunk=8", "model.decay=alibi"], []),
        pytest.param(["model=gpt_tiny"], ["trainer.compile=true"], marks=SLOW),
        pytest.param(["model.n_layer=1"], ["trainer.compile=true"], marks=SLOW),
        *(
            pytest.param(
                [*x, "trainer.precision=fp32"], ["trainer.accelerator=cuda"], marks=needs_gpu
            )
            for x in MODELS.values()
        ),
    ],
)
def test_with_other_features(lab, tokenizer, with_whole_logits, monkeypatch, keys, execution):
    reference = with_whole_logits(tokenizer, *keys)
    if "trainer.compile=true" not in execution:  # no pass may fall back to whole logits
        monkeypatch.setattr(task, "F", None)
    assert_same_result(lab.train(tokenizer, *keys, *execution), reference)


def test_plan_counts_one_chunk_of_logits(lab, tokenizer, command, monkeypatch):
    keys = lab.overrides(tokenizer, "data.batch_size=512", "data.micro_batch_size=512")
    monkeypatch.setattr(head, "CHUNK_LOGITS", {"cuda": 1, "other": 1})
    fused = command("plan", *keys)
    monkeypatch.setattr(task, "LEAST_VOCABULARY", 2**31)
    logits = 512 * 16 * VOCAB * 4
    assert command("plan", *keys)["peak_bytes"] - fused["peak_bytes"] > 2 * logits


class Capped(Dragon):
    def write(self, v):
        return super().write(v).tanh()


class Doubled(GPT):
    def forward(self, tokens):
        return 2 * super().forward(tokens)


def edited(write):
    """As if `Dragon.write` had been edited in the source."""
    model = Dragon(VOCAB, 1, 8, 2, 8)
    model.write = lambda *arguments: write(Dragon.write(model, *arguments))
    return model


def changed_gpt(change):
    change(model := GPT(VOCAB, 1, 8, 2))
    return model


def halve(module, _, logits):
    return logits / 2


CHANGES = {
    "its own write": lambda: Capped(VOCAB, 1, 8, 2, 8),
    "its own forward": lambda: Doubled(VOCAB, 1, 8, 2),
    "an edit with a function": lambda: edited(torch.tanh),
    "an edit with an operator": lambda: edited(lambda logits: logits * 2),
    "an edit in place": lambda: edited(lambda logits: logits.mul_(2)),
    "a bias": lambda: changed_gpt(lambda m: setattr(m, "lm_head", nn.Linear(8, VOCAB))),
    "a hook on the head": lambda: changed_gpt(lambda m: m.lm_head.register_forward_hook(halve)),
    "a hook on the model": lambda: changed_gpt(lambda m: m.register_forward_hook(halve)),
    "a patch": lambda: changed_gpt(
        lambda m: setattr(m, "forward", lambda *x, **y: GPT.forward(m, *x, **y).tanh())
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_code_that_changes_the_logits_is_not_skipped(change):
    model, batch = CHANGES[change](), torch.arange(40).view(2, 2, 10)
    expected = task.LanguageModeling().loss(model, batch)[0]
    for _ in range(2):
        assert task.LanguageModeling(vocab_size=VOCAB).loss(model, batch)[0].equal(expected)
