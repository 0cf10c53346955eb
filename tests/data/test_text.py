import functools
import gzip
import hashlib
import http.server
import json
import sysconfig
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.data.config import TextConfig
from dragon_exp.data.order import locate
from dragon_exp.data.reading import encoding
from dragon_exp.data.reading.corpus import open_corpus
from dragon_exp.data.reading.splits import corpus_files
from dragon_exp.data.reading.tokenizers import ByteTokenizer, load_tokenizer
from dragon_exp.data.text import TextDataset

TEXT = "première ligne\n\nsecond line 龍\n" * 4


def read(path, tokenizer=None, **keys):
    config = TextConfig(path=str(path), **keys)
    return open_corpus(corpus_files(config)[0], config, tokenizer or ByteTokenizer())


def text_of(path, **keys):
    return bytes(read(path, **keys).tokens).decode()


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("bom.txt", TEXT.encode("utf-8-sig"), "utf-8-sig"),
        ("crlf [1] é.txt", TEXT.replace("\n", "\r\n").encode(), "utf-8-sig"),
        ("cr", TEXT.replace("\n", "\r").encode(), "utf-8-sig"),
        ("wide.txt", TEXT.encode("utf-16"), "utf-16"),
        ("packed.TXT.GZ", gzip.compress(TEXT.encode()), "utf-8-sig"),
        ("one.jsonl", b"\xef\xbb\xbf\r\n" + json.dumps({"text": TEXT}).encode(), "utf-8-sig"),
        ("one.jsonl.gz", gzip.compress(json.dumps({"text": TEXT}).encode()), "utf-8-sig"),
        ("tokens.bin", np.array(list(TEXT.encode()), "<u2").tobytes(), "utf-8-sig"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_are_the_same_corpus(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "clean.txt").write_bytes(TEXT.encode())
    assert text_of(tmp_path / name, encoding=encoding) == TEXT
    assert read(tmp_path / name, encoding=encoding).digest == read(tmp_path / "clean.txt").digest


def test_folders_and_globs(tmp_path, monkeypatch):
    root = tmp_path / "my [texts]"
    for name in ("b.txt", "a.md", "sub/c.txt", ".hidden", ".git/d.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(Path(name).stem)
    (root / "blank.txt").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert text_of("~/my [texts]") == "a\n\nb\n\nc"
    assert text_of(root / "**/*.txt", separator="|\\n") == "b|\nc"
    assert text_of(root, val_path=str(root / "sub")) == "a\n\nb"


def test_the_default_corpus_is_the_standard_library():
    files = corpus_files(TextConfig())[0]
    assert files == sorted(files) and Path(sysconfig.get_path("stdlib"), "argparse.py") in files


def test_prompts_are_masked(tmp_path):
    records = [{"text": "ab"}, {"q": "why", "a": "so"}, {"text": "c"}]
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    corpus = read(file, prompt_field="q", completion_field="a", separator="|")
    assert bytes(corpus.tokens) == b"ab|whyso|c"
    assert bytes(corpus.tokens[corpus.learned]) == b"ab|so|c"
    file.write_text('{"body": "x", "text": "y"}')
    assert text_of(file, text_field="body") == "x"


def test_a_nanogpt_folder_has_its_own_split(tmp_path):
    np.arange(100, dtype="<u2").tofile(tmp_path / "train.bin")
    header = np.array([20240520, 1, 7] + [0] * 253, "<i4").tobytes()  # as llm.c writes it
    (tmp_path / "val.bin").write_bytes(header + np.arange(7, dtype="<u2").tobytes())
    (tmp_path / "prepare.py").write_text("import numpy")
    dataset = TextDataset(TextConfig(path=str(tmp_path)), 0, ByteTokenizer())
    assert (len(dataset.train), dataset.held_out.tokens.tolist()) == (100, list(range(7)))


def test_the_cache_follows_the_content_and_repairs_itself(tmp_path):
    (file := tmp_path / "a.txt").write_text("one")
    cache = {"cache_dir": str(tmp_path / "cache")}
    assert not read(file, **cache).was_cached
    file = file.rename(tmp_path / "b.txt")
    assert read(file, **cache).was_cached
    file.write_text("two")
    (read(file, **cache).folder / "tokens").write_bytes(b"t")
    assert text_of(file, **cache) == "two"


def test_a_cache_of_features_inside_the_corpus_is_not_read(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (features := tmp_path / "cache" / "features").mkdir(parents=True)
    (features / "b.txt").write_text("two")
    assert text_of(tmp_path, cache_dir=str(tmp_path / "cache")) == "one"


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    (file := tmp_path / "large.txt").write_bytes(b"one endless line " * 3_000_000)
    tracemalloc.start()
    corpus = read(file, cache_dir=str(tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(corpus) == 51_000_000 and peak < 10e6


@given(st.integers(1, 9000), st.integers(0, 5), st.integers(0, 3))
def test_an_epoch_is_a_permutation(size, seed, epoch):
    places = [locate(seed, size, epoch * size + draw) for draw in range(size)]
    assert sorted(places) == [(epoch, index) for index in range(size)]


@given(length=st.integers(40, 250), seq_len=st.integers(1, 19), most=st.integers(1, 200))
def test_windows(tmp_path_factory, length, seq_len, most):
    file = tmp_path_factory.getbasetemp() / "counting.bin"
    np.arange(length, dtype="<u2").tofile(file)
    config = TextConfig(path=str(file), seq_len=seq_len, val_fraction=0.3, val_max_tokens=most)
    dataset, split = TextDataset(config, 0, ByteTokenizer()), int(0.7 * length)
    targets = dataset.validation_batch(range(dataset.validation_rows))["targets"]
    assert targets[targets >= 0].tolist() == list(range(split + 1, length))[:most]

    rows = torch.cat([dataset.batch(step, range(16))["inputs"] for step in range(12)])
    epoch = rows[: dataset.windows].flatten().sort().values
    assert epoch.equal(torch.arange(len(epoch)) + epoch[0]) and len(epoch) > split - 2 * seq_len
    assert rows.max() < split - 1
    part = dataset.batch(7, range(3, 9))
    assert part["inputs"].equal(rows[115:121]) and part["targets"].equal(part["inputs"] + 1)


def test_seeds_and_epochs_change_the_order_and_the_offset(lab):
    first, second = (
        TextDataset(TextConfig(path=str(lab.text)), s, ByteTokenizer()) for s in (0, 1)
    )
    assert not first.batch(0, range(16))["inputs"].equal(second.batch(0, range(16))["inputs"])
    seen = {
        bytes(row.tolist()) for step in range(20) for row in first.batch(step, range(16))["inputs"]
    }
    assert len(seen) > 3 * first.windows


@pytest.fixture
def bpe(lab):
    made = tokenizers.ByteLevelBPETokenizer()
    made.train([str(lab.text)], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    made.enable_truncation(8)
    made.save(str(lab.folder / "tokenizer.json"))
    made.no_truncation()
    return made


def test_a_tokenizer_gives_the_tokens_of_the_whole_text(lab, bpe, monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK", 50)
    tokenizer, text = load_tokenizer(str(lab.folder)), lab.text.read_text(encoding="utf-8")
    tokens = read(lab.text, tokenizer).tokens
    assert tokens.tolist() == bpe.encode(text).ids
    assert tokenizer.count_bytes(tokens) == len(text.encode())
    decode = tokenizer.decoder()
    assert "".join(decode([token]) for token in tokenizer.encode(["a 龍"])[0].tolist()) == "a 龍"


def test_a_run_carries_its_tokenizer(lab, bpe):
    file = lab.folder / "tokenizer.json"
    run = lab.train(f"data.tokenizer={file}", "data.separator=<end>", "trainer.max_steps=2")
    file.unlink()
    trained = dragon_exp.load(run.path)
    assert trained.tokenizer.encode(["a dragon"])[0].tolist() == bpe.encode("a dragon").ids
    tuned = lab.train(f"run.init_from={run.path}", "trainer.max_steps=1", name="tuned")
    assert tuned.read("spec.json")["model"]["vocab_size"] == bpe.get_vocab_size()


def test_a_download_is_checked_and_kept(tmp_path):
    (tmp_path / "input.txt").write_bytes(TEXT.encode())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/input.txt"
        right = TextConfig(url=url, sha256=hashlib.sha256(TEXT.encode()).hexdigest())
        wrong = TextConfig(url=url, sha256="0" * 64)
        try:
            files = corpus_files(right)[0]
            with pytest.raises(UsageError, match="its SHA-256 is"):
                corpus_files(wrong)
        finally:
            server.shutdown()
    assert corpus_files(right)[0] == files and files[0].read_bytes() == TEXT.encode()
    with pytest.raises(UsageError, match=r"Cannot download .* pass data.path=FILE"):
        corpus_files(wrong)
