"""data.tokenizer=bpe"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading import bpe
from dragon_exp.data.reading.choose_tokenizer import choose_tokenizer
from dragon_exp.data.text import TextDataset
from tests.data.reading.samples import DOCUMENTS, END, STORY, ids, put
from tests.support import ROOT, assert_identical


def trained(path, vocab_size=300, **keys):
    config = TextConfig(path=path, tokenizer="bpe", vocab_size=vocab_size, seq_len=4, **keys)
    return TextDataset(config, 0, choose_tokenizer(config, None))


def model_of(tokenizer):
    return json.loads(tokenizer.definition)["model"]


def test_it_is_the_librarys_bpe_of_the_training_text():
    ours = trained(put("a.txt", STORY), val_path=put("b.txt", "zq" * 999)).tokenizer
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator([STORY], vocab_size=300, min_frequency=0, show_progress=False)
    assert model_of(ours)["merges"] == json.loads(theirs.to_str())["model"]["merges"]
    assert ours.vocab_size == 300 and ours.decode(ours.encode("龍 \0é")) == "龍 \0é"


def test_it_learns_nothing_from_the_held_out_end(said):
    data = trained(put("a.txt", "a b " * 500 + " marvellously" * 150 + " zzzzqqqq" * 10), 400)
    tokenizer = data.tokenizer
    assert "zzzzqqqq" not in tokenizer.decode(data.train.tokens)
    assert not [pair for pair in model_of(tokenizer)["merges"] if "z" in "".join(pair)]
    assert any(f"gives only {tokenizer.vocab_size} tokens" in message for message in said)

    # Once a long word is one token, the last tenth of the tokens is far over a tenth of the bytes.
    data = trained(put("b.txt", "a b " * 500 + " marvellously" * 60 + " a b" * 10))
    merged = ["".join(pair) for pair in model_of(data.tokenizer)["merges"]]
    text = data.tokenizer.decode(data.train.tokens).replace(" ", "Ġ")
    assert merged and all(token in text for token in merged)


def test_a_separator_in_angle_brackets_is_one_token():
    data = trained(put("a.jsonl", DOCUMENTS), separator=f"{END}\\n")
    [end] = data.tokenizer.encode(END)
    assert np.count_nonzero(data.corpora[0].tokens == end) == 39
    assert not [pair for pair in model_of(data.tokenizer)["merges"] if "|" in "".join(pair)]


def test_it_is_cached_and_the_same_every_time(said):
    first = trained(put("a.txt", STORY), cache_dir="cache")
    second = trained(put("moved.txt", STORY), cache_dir="cache")
    assert second.fingerprint == first.fingerprint
    assert [data.prepare_cache("cpu")["cached"] for data in (first, second)] == [False, True]
    assert said.count("Training a BPE of 300 tokens") == 1
    [file] = Path("cache/bpe").glob("*.json")
    file.write_text(file.read_text().replace("the", "teh"))
    assert trained("a.txt", cache_dir="cache").fingerprint == first.fingerprint
    assert said.count("Training a BPE of 300 tokens") == 2


def test_the_number_of_threads_changes_nothing():
    code = (
        "import sys; from dragon_exp.data.reading.bpe import train_bpe;"
        "print(ascii(train_bpe(sys.argv[1].splitlines(), 300).definition))"
    )
    env = os.environ | {"RAYON_NUM_THREADS": "7", "TOKENIZERS_PARALLELISM": "true"}
    out = subprocess.check_output([sys.executable, "-c", code, STORY], cwd=ROOT, env=env, text=True)
    assert out.strip() == ascii(bpe.train_bpe(STORY.splitlines(), 300).definition)


def test_a_large_corpus_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(bpe, "_SLICE", 100)
    monkeypatch.setattr(bpe, "MAX_BYTES", 1000)
    words = ["alpha", "bravo", "charlie", "delta", "echo"]
    file = put("a.txt", "".join(f" {word}" * 999 for word in words))
    tokenizer = trained(file, val_path=put("b.txt", "held out")).tokenizer
    assert [len(tokenizer.encode(f" {word}")) for word in words] == [1] * 5


def test_a_run_carries_it(lab, command):
    keys = ["data.tokenizer=bpe", "data.vocab_size=280", "trainer.max_steps=4"]
    assert command("plan", *lab.overrides(*keys)) and not Path("../cache/dragon_exp/bpe").exists()
    whole = lab.train(*keys, name="whole")
    lab.train(*keys, "trainer.stop_at=2")
    assert_identical(lab.train(*keys, "data.cache_dir=empty"), whole)
    other = f"data.path={put('other.txt', STORY)}"
    tuned = lab.train(f"run.init_from={whole.path}", other, "trainer.max_steps=1", name="tuned")
    first, second = (dragon_exp.load(run.path).tokenizer for run in (whole, tuned))
    assert first.definition == second.definition and first.vocab_size == 280
    assert not Path("empty/bpe").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer": "bpe"}, "needs its size"),
        ({"vocab_size": 300}, "is for data.tokenizer=bpe"),
        ({"tokenizer": "bpe", "vocab_size": 256, "separator": END}, "at least 257"),
        ({"tokenizer": "bpe", "vocab_size": 300, "reader_version": 1}, "has no data.vocab_size"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(UsageError, match=message):
        ids(put("a.txt", STORY), **keys)
