"""Tokens that other trainers wrote."""

import gzip
import io
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models

import dragon_exp
from dragon_exp import UsageError
from tests.data.reading.samples import STORY, byte_level, corpora, ids, llm_c, put, text_of

TOKENS = [1 + i % 300 for i in range(500)]


@pytest.fixture
def bpe():
    return put("bpe.json", byte_level().to_str())


def raw(dtype, tokens=TOKENS):
    return np.array(tokens, dtype).tobytes()


def saved(save, value):
    stream = io.BytesIO()
    np.save(stream, value) if save is np.save else save(value, stream)
    return stream.getvalue()


def megatron_index(code):
    return b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 1, 2)


CONTAINERS = {
    "nanoGPT": ({"a.bin": raw("<u2")}, {}),
    "llm.c": ({"a.bin": llm_c(TOKENS)}, {}),
    "llm.c, compressed": ({"a.bin.gz": gzip.compress(llm_c(TOKENS))}, {}),
    "Megatron": ({"a.bin": raw("<i4"), "a.idx": megatron_index(4)}, {}),
    "lit-gpt": ({"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, 500) + raw("<u2")}, {}),
    "NumPy": ({"a.npy": saved(np.save, np.array(TOKENS, ">i8").reshape(20, 25))}, {}),
    "torch": ({"a.pt": saved(torch.save, torch.tensor(TOKENS).reshape(20, 25))}, {}),
    "a named width": ({"a.bin": raw("<u4")}, {"token_dtype": "uint32"}),
    "a named format": ({"a.tok": raw("<u2")}, {"format": "tokens"}),
    "shards": ({"0.bin": llm_c(TOKENS[:9]), "1.bin": raw("<u2", TOKENS[9:]), "README": "x"}, {}),
    "records": ({"a.jsonl": [{"input_ids": TOKENS[:9]}, {"input_ids": TOKENS[9:]}]}, {}),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_container_gives_the_tokens_that_were_put_in(bpe, container):
    files, keys = CONTAINERS[container]
    for name, content in files.items():
        put(f"data/{name}", content)
    assert ids("data", tokenizer=bpe, **keys) == TOKENS


def test_an_llm_c_shard_of_wide_tokens():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    tokens, large = [65530 + i % 20 for i in range(500)], put("large.json", words.to_str())
    assert ids(put("a.bin", llm_c(tokens, 20240801, 7, "<u4")), tokenizer=large) == tokens
    with pytest.raises(UsageError, match=r"Set data.token_dtype=uint32"):
        ids(put("bare.bin", raw("<u4", tokens)), tokenizer=large)


def test_the_validation_shard_of_llm_c_is_not_trained_on(bpe, command):
    train, val = ([first + i % 100 for i in range(500)] for first in (1, 201))
    put("shards/tales_train_000001.bin", llm_c(train))
    put("shards/tales_val_000000.bin", llm_c(val))
    assert [part.tokens.tolist() for part in corpora("shards", tokenizer=bpe)] == [train, val]
    report = command("prepare", "data.path=shards", f"data.tokenizer={bpe}")
    assert (report["train_tokens"], report["val_tokens"]) == (500, 500)


def test_rows_for_transformers_lose_their_padding_and_keep_their_mask():
    row = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, 6, 7, -100]}
    corpus, _ = corpora(put("a.jsonl", [row, {"input_ids": [8], "labels": 1}]))
    assert corpus.tokens.tolist() == [5, 6, 7, 8]
    assert corpus.learned.tolist() == [False, True, True, True]


def put_characters():
    letters = sorted(set(STORY))
    tokens = [letters.index(letter) for letter in STORY]
    put("e/train.bin", raw("<u2", tokens[:1500]))
    put("e/val.bin", raw("<u2", tokens[1500:]))
    put("e/meta.pkl", pickle.dumps({"vocab_size": 25, "itos": dict(enumerate(letters))}))


def test_the_characters_of_a_nanogpt_folder_are_the_vocabulary(lab, command):
    put_characters()
    run = lab.train("data.path=e", "trainer.max_steps=1")
    data, (train, val) = run.read("spec.json")["data"], corpora("e")
    assert (data["vocab_size"], data["train_tokens"], data["val_tokens"]) == (25, 1500, 105)
    Path("e/meta.pkl").unlink()
    tokenizer = dragon_exp.load(run.path).tokenizer
    assert tokenizer.decode([*train.tokens, *val.tokens]) == STORY
    assert tokenizer.encode("the ") == [20, 10, 7, 1]
    text = command("generate", run.path, "--prompt", "the ", "--tokens", 20)["text"]
    assert len(text) >= 20 and set(text) <= set(STORY)
    with pytest.raises(UsageError, match="no token for 'Z'"):
        tokenizer.encode("the Z")


def test_the_default_sample_does_not_refuse_a_vocabulary_without_a_newline(lab):
    put("e/train.bin", raw("<u2", [0, 1, 2] * 500))
    put("e/meta.pkl", pickle.dumps({"itos": dict(enumerate("ab "))}))
    run = lab.train("data.path=e", "trainer.max_steps=1", "callbacks=default")
    assert "No sample at step 1" in (run.path / "train.log").read_text()


def test_another_tokenizer_is_refused_beside_a_list_of_characters(bpe):
    put_characters()
    with pytest.raises(UsageError, match=r"Set data.tokenizer=.*meta.pkl"):
        ids("e", tokenizer=bpe)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_no_pickle_runs_code():
    put_characters()
    put("e/meta.pkl", pickle.dumps({"itos": MakesAFolder()}))
    with pytest.raises(UsageError, match=r"meta.pkl .* it would run \w+.mkdir"):
        text_of("e")
    with pytest.raises(UsageError, match="holds more than tensors"):
        text_of(put("a.pt", saved(torch.save, MakesAFolder())))
    with pytest.raises(UsageError, match="holds object, not whole numbers"):
        text_of(put("a.npy", saved(np.save, np.array([MakesAFolder()]))))
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.bin", llm_c(TOKENS)[:-2], {}, "has 499 tokens, and its header says 500"),
        ("a.bin", raw("<u2")[:-1], {}, "odd size"),
        ("a.bin", raw("<i8"), {}, "Set data.token_dtype=int64"),
        ("a.bin", raw("<u2", [1, 335]), {}, "has the token 335, but .* has only 335"),
        ("a.bin", llm_c(TOKENS), {"token_dtype": "uint32"}, "Remove data.token_dtype"),
        ("a.bin", llm_c(TOKENS, magic=20240326), {}, "holds weights"),
        ("a.bin", saved(torch.save, torch.ones(2)), {}, "rename it to end in .pt"),
        ("a.bin", raw("<u2"), {"tokenizer": "bpe", "vocab_size": 300}, "bpe learns from text"),
        ("a.npy", saved(np.save, np.array([1, -1])), {}, "has the token -1"),
        ("a.npy", saved(np.save, np.ones(3)), {}, "holds float64"),
        ("a.npy", saved(np.save, np.ones((2, 3), int).T), {}, "column by column"),
        ("a.npy", saved(np.save, np.ones(3, int))[:20], {}, "Get the file again"),
        ("a.pt", saved(torch.save, {"w": torch.ones(2)}), {}, "holds a dict"),
        ("a.jsonl", [{"input_ids": [1.5]}], {}, "line 1: 'input_ids' must be a list"),
        ("a.txt", "text", {"token_dtype": "uint32"}, "is not read as tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(bpe, name, content, keys, message):
    with pytest.raises(UsageError, match=message):
        ids(put(name, content), **{"tokenizer": bpe} | keys)
