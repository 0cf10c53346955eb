"""A document's tokens are those that the tokenizer's own library gives its whole text."""

import gzip
import io
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import dragon_exp
from benchmarks import tokenizing
from dragon_exp import UsageError
from dragon_exp.data.reading import bpe, encoding, report
from dragon_exp.data.reading.formats.fields import Piece
from dragon_exp.data.reading.tokenizers import load_tokenizer, restore_tokenizer
from tests.data.reading.samples import (
    DOCUMENTS,
    END,
    LINES,
    PAIRS,
    STORY,
    byte_level,
    corpora,
    ids,
    put,
    sentencepiece_model,
    space_marker,
)


def word_pieces():
    made = Tokenizer(models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=12))
    made.normalizer = normalizers.BertNormalizer()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"], show_progress=False)
    made.train_from_iterator(LINES, trainer)
    return made


KINDS = {
    "byte level": byte_level,
    "byte level with a space": lambda: byte_level(prefix_space=True),
    "space marker": space_marker,
    "metaspace": lambda: space_marker(metaspace=True),
    "word pieces": word_pieces,
    "sentencepiece": None,
}


@cache
def ours_and_theirs(kind):
    if KINDS[kind] is None:
        theirs = SentencePieceProcessor(model_proto=sentencepiece_model())
        return load_tokenizer(put("tokenizer.model", sentencepiece_model())), theirs.encode
    made = KINDS[kind]()
    return restore_tokenizer(made.to_str()), lambda text: made.encode(text).ids


PARTS = st.sampled_from([*LINES[:9], " ", "   ", "\n", "\n\n", "é", "龍" * 9, "the" * 9, "12", END])


@pytest.mark.parametrize("kind", KINDS)
@given(parts=st.lists(PARTS, min_size=20, max_size=60), prompt=st.integers(0, 20))
def test_cuts_change_neither_tokens_nor_mask(kind, parts, prompt):
    ours, theirs = ours_and_theirs(kind)
    pieces = [Piece("".join(parts[:prompt]), learned=False), *map(Piece, parts[prompt:])]

    def encoded():
        blocks = list(encoding.encode_documents([pieces], "", ours))
        masks = [np.ones(len(b.tokens), bool) if b.learned is None else b.learned for b in blocks]
        return np.concatenate([b.tokens for b in blocks]).tolist(), np.concatenate(masks).tolist()

    whole = encoded()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "CHUNK", 64)
        patch.setattr(encoding, "CONTEXT", 32)
        assert encoded() == whole and whole[0] == theirs("".join(parts))


@pytest.mark.parametrize("metaspace", [False, True])
def test_no_space_marker_is_added_inside_a_corpus(metaspace):
    made = space_marker(metaspace)
    tokenizer, text = put("tokenizer.json", made.to_str()), " ".join(LINES * 45)
    tokens = ids(put("long.txt.gz", gzip.compress(text.encode())), tokenizer=tokenizer)
    assert tokens == made.encode(text).ids and len(tokens) == 13_500

    corpus, _ = corpora(put("pairs.jsonl", PAIRS), tokenizer=tokenizer)
    assert (len(corpus), corpus.learned.sum()) == (278, 158)
    assert corpus.tokens[:7].tolist() == [285, 333, 317, 285, 352, 13, 13]
    assert made.token_to_id("▁") not in corpus.tokens


def test_a_token_across_the_end_of_the_prompt_is_learned():
    file = put("pair.jsonl", [{"prompt": "the otter fi", "completion": "nds"}])
    corpus, _ = corpora(file, tokenizer=put("bpe.json", byte_level().to_str()))
    assert byte_level().decode(corpus.tokens[corpus.learned]) == " finds"


def test_bpe_dropout_is_off():
    definition = json.loads(byte_level().to_str())
    definition["model"]["dropout"] = 0.3
    keys = {"tokenizer": put("dropout.json", json.dumps(definition))}
    for cache_dir in ("one", "two"):
        tokens = ids(put("story.txt", STORY), cache_dir=cache_dir, **keys)
        assert tokens == byte_level().encode(STORY).ids and len(tokens) == 420


def test_a_sentencepiece_model(lab):
    file, story = put("llama/tokenizer.model", sentencepiece_model()), put("story.txt", STORY)
    theirs, tokens = SentencePieceProcessor(file), ids(story, tokenizer="llama")
    assert tokens == theirs.encode(STORY) and len(tokens) == 627

    corpus, _ = corpora(put("pairs.jsonl", PAIRS[:2]), tokenizer=file, separator="</s>")
    first, second = (theirs.encode(pair["prompt"] + pair["completion"]) for pair in PAIRS[:2])
    assert corpus.tokens.tolist() == [*first, theirs.eos_id(), *second]
    assert theirs.decode(corpus.tokens[corpus.learned].tolist()) == "the lantern. a pebble."

    run = lab.train(f"data.path={story}", f"data.tokenizer={file}", "trainer.max_steps=1")
    Path(file).unlink()
    carried, text = dragon_exp.load(run.path).tokenizer, "the 龍 finds\n a map"
    assert (carried.vocab_size, carried.encode(text)) == (340, theirs.encode(text))
    decode = carried.decoder()
    assert "".join(decode([token]) for token in theirs.encode(text)) == text
    assert carried.count_bytes(np.array(carried.encode(f"{text}</s>"))) == len(text.encode())


def test_what_cannot_be_tokenized_is_refused(monkeypatch):
    with pytest.raises(UsageError, match="neither JSON nor a SentencePiece model"):
        load_tokenizer(put("tokenizer.model", b"\x80 something else"))
    monkeypatch.setattr(encoding, "CHUNK", 1000)
    monkeypatch.setattr(encoding, "MAX_UNCUT", 3000)
    tokenizer = bpe.train_bpe(["a" * 64], 262)
    with pytest.raises(UsageError, match="that the tokenizer reads as one word"):
        list(encoding.encode_documents([[Piece("a" * 9000)]], "", tokenizer))


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(monkeypatch, said):
    monkeypatch.setattr(report, "LINE_SECONDS", 0)
    screen = io.StringIO()
    for is_terminal in (False, True):
        console = Console(file=screen, force_terminal=is_terminal, force_interactive=is_terminal)
        monkeypatch.setattr(report, "Console", lambda stderr, console=console: console)
        ids(put("story.txt", STORY), cache_dir=f"cache {is_terminal}")
        assert said.count("Tokenizing: 100%, 1,605 tokens") == 1
        assert ("1,605 tokens" in screen.getvalue()) == is_terminal


def test_the_benchmark_gives_both_sides_the_same_work():
    file, tokenizer = Path(put("a.jsonl", DOCUMENTS)), put("bpe.json", byte_level().to_str())
    ours, theirs = (row.split("|")[2] for row in tokenizing.rows(file, tokenizer))
    assert ours == theirs == f" {sum(len(byte_level().encode(t)) for t in LINES[:40])} tokens "
