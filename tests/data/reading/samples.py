"""Small corpora and tokenizers, and a quick way to read them."""

import io
import json
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import dragon_exp
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.choose_tokenizer import choose_tokenizer
from dragon_exp.data.reading.corpus import open_corpora

END = "<|endoftext|>"
WHO = ["the otter", "a heron", "the miller", "a fox", "the ferry", "a moth"]
DOES = ["finds", "carries", "counts", "paints", "follows"]
WHAT = ["the lantern", "a pebble", "the barley", "a ribbon", "the bridge", "a kettle", "the map"]
LINES = [f"{WHO[i % 6]} {DOES[i % 5]} {WHAT[i % 7]}." for i in range(60)]
STORY = "\n".join(LINES) + "\n"
DOCUMENTS = [{"text": line} for line in LINES[:40]]
PAIRS = [
    {"prompt": f"{WHO[i % 6]} {DOES[i % 5]}", "completion": f" {WHAT[i % 7]}."} for i in range(40)
]


def put(name, content):
    """Write a file, with its folders. A list is written as JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    (file := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(name)


def corpora(path=None, **keys):
    """The training corpus, and the validation corpus if it is separate."""
    config = TextConfig(path=path and str(path), **keys)
    config.check(_default_config())
    return open_corpora(config, choose_tokenizer(config, None))[:2]


@cache
def _default_config():
    return dragon_exp.compose([])


def ids(path=None, **keys):
    return corpora(path, **keys)[0].tokens.tolist()


def text_of(path=None, **keys):
    return bytes(ids(path, **keys)).decode()


def parquet(texts):
    pq.write_table(pa.table({"text": texts}), stream := io.BytesIO(), row_group_size=7)
    return stream.getvalue()


def llm_c(tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.array([magic, version, len(tokens)] + [0] * 253, "<i4")
    return header.tobytes() + np.array(tokens, dtype).tobytes()


@cache
def byte_level(prefix_space=False):
    """GPT-2's kind of tokenizer, with 335 tokens."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator(LINES, trainer)
    return made


@cache
def space_marker(metaspace=False):
    """Llama 2's kind: a space marker before the text, and bytes for unknown characters."""
    seed = Tokenizer(models.BPE())
    seed.pre_tokenizer = pre_tokenizers.Metaspace()
    seed.train_from_iterator(LINES, trainers.BpeTrainer(vocab_size=110, show_progress=False))
    learned = json.loads(seed.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *learned["vocab"]]
    vocab, merges = {n: i for i, n in enumerate(names)}, [tuple(m) for m in learned["merges"]]
    made = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    made.add_special_tokens(names[:3])
    if metaspace:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        marking = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        made.normalizer = normalizers.Sequence(marking)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return made


@cache
def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()
