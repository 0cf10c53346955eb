import json
import math
import random

import pytest
import torch

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.launch.check_config import check_config
from dragon_exp.models.build import meta_model
from study import corpora, measure, report
from study.llama import Llama
from tests.support import ROOT, sentence

STUDY = ROOT / "study"
TOKENS = torch.randint(50, (2, 9), generator=torch.Generator().manual_seed(0))


def documents(count=200):
    rng = random.Random(0)
    return [f"{index}: {sentence(rng, 30)}" for index in range(count)]


def test_parts_share_no_document_and_do_not_depend_on_the_order(tmp_path):
    sizes = {"val": 1000, "test": 1000, "train": 5000}
    copies = [text.replace("\n", "\r\n") + "\n" for text in reversed(documents())]
    corpora.write_parts(documents(), tmp_path / "a", sizes)
    corpora.write_parts([*copies, "", *documents()], tmp_path / "b", sizes)
    a, b = ([(tmp_path / x / f"{part}.jsonl").read_text() for part in sizes] for x in "ab")
    texts = [[json.loads(line)["text"] for line in part.splitlines()] for part in a]
    assert a == b and len(set().union(*texts)) == sum(map(len, texts))
    for part, size in zip(texts, sizes.values(), strict=True):
        assert size <= sum(len(text.encode()) + 2 for text in part) < size + 300


@pytest.mark.parametrize("size", ["1m", "5m", "25m"])
def test_the_families_have_equal_parameters(size):
    counts = []
    for family in report.FAMILIES:
        config = check_config(dragon_exp.compose([f"experiment={family}_{size}"], config_dir=STUDY))
        counts.append(sum(p.numel() for p in meta_model(config.model, 256).parameters()))
    assert max(counts) < 1.01 * min(counts)


def test_the_llamas_shifted_keys_are_those_of_the_token_before():
    torch.manual_seed(0)
    shifted, plain = Llama(50, 1, 16, 2, shifted_heads=1), Llama(50, 1, 16, 2)
    plain.load_state_dict(shifted.state_dict())
    seen = []
    for model in (shifted, plain):
        keys = model.causal_lm.model.layers[0].self_attn.k_proj
        keys.register_forward_hook(lambda _, __, output: seen.append(output))
        model(TOKENS)
    assert seen[0][..., :8].equal(seen[1][..., :8]) and not seen[0][:, 0, 8:].any()
    assert seen[0][:, 1:, 8:].equal(seen[1][:, :-1, 8:])


def test_the_llamas_cache_gives_the_logits_of_a_whole_pass():
    torch.manual_seed(0)
    model, cache = Llama(50, 2, 16, 2, shifted_heads=1).double().eval(), None
    for parameter in model.parameters():
        parameter.data *= 5
    for start, stop in ((0, 6), (6, 7), (7, 9)):
        logits, cache = model.read_with_cache(TOKENS[:, start:stop], cache)
        torch.testing.assert_close(logits, model(TOKENS)[:, stop - 1])


def test_a_loss_between_two_sizes_is_on_their_power_law():
    points = [report.Point(x, x, x, [x**-0.5], {}) for x in (1, 100)]
    assert report.loss_at(points, "flops", 25) == pytest.approx(0.2)
    assert report.loss_at(points, "seconds", 101) is None


def test_the_sweep_is_measured_and_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sizes = {"val": 1000, "test": 1000, "train": 5000}
    corpora.write_parts(documents(), tmp_path / "outputs/corpora/prose", sizes)
    tiny = ["data.seq_len=8", "data.batch_size=2", "trainer.max_steps=2", "logger=none"]
    tiny += [
        "model.n_layer=1",
        "model.n_embd=16",
        "model.n_head=2",
        "trainer.accelerator=cpu",
        "run.name=final",
    ]
    jobs = ["experiment=plus_1m,gpt_1m,llama_1m", "data=prose_test", "seed=0"]
    sweep = ["-m", "-cn", "final", "--config-dir", str(STUDY)]
    assert main([*sweep, *jobs, *tiny]) == 0
    folder = tmp_path / "outputs/final"
    measure.measure_all(folder)
    [plus], [gpt], [llama] = report.read_points(folder)["prose"].values()
    assert plus.measured["sparsity"] == pytest.approx({"x": 0.5, "g": 0.22}, abs=0.05)
    assert llama.measured["by_position"] == pytest.approx([math.log(256)] * 8, abs=0.2)
    assert llama.flops == pytest.approx(gpt.flops, rel=0.05)
    capsys.readouterr()
    report.report(folder, tmp_path / "study.png")
    assert f"| GPT | 0.01M | {gpt.loss:.3f} | 1 |" in capsys.readouterr().out
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")
