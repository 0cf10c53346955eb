"""A run's tokenizer, as files that `AutoTokenizer` loads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from dragon_exp.data.chat.template import PLAIN
from dragon_exp.data.reading.tokenizers import SentencePieceTokenizer, Tokenizer
from dragon_exp.errors import UsageError

_NUL = "\x00"  # pads rows of bytes, since a new token would have no embedding


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, start: int | None, ends: Sequence[int], is_pretrained: bool
) -> Any:
    """Write transformers' tokenizer, and return it.

    `start` becomes its bos_token and one of `ends` its eos_token, if they are special tokens. Only
    a pretrained model's own tokenizer keeps its post-processor, which puts tokens around a text.
    """
    if tokenizer.definition is None:
        inner = _bytes()
    elif isinstance(tokenizer, SentencePieceTokenizer):
        inner = _sentencepiece(tokenizer.model, tokenizer.added_tokens)
    else:
        parts = json.loads(tokenizer.definition)
        if "dropout" in parts["model"]:
            parts["model"]["dropout"] = None
        if not is_pretrained:
            parts["post_processor"] = None
        inner = tokenizers.Tokenizer.from_str(json.dumps(parts))
    written = PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token=_NUL if tokenizer.definition is None else None,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
    special = {index: token.content for index, token in written.added_tokens_decoder.items()}
    written.bos_token = special.get(start)
    written.eos_token = next((special[end] for end in ends if end in special), None)
    written.pad_token = written.pad_token or written.eos_token
    written.chat_template = tokenizer.chat_template or PLAIN
    written.save_pretrained(folder)
    return written


def _bytes() -> Any:
    letters = bytes_to_unicode() | {0: _NUL}
    inner = tokenizers.Tokenizer(models.BPE({x: byte for byte, x in letters.items()}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    return inner


def _sentencepiece(model: bytes, added: Sequence[str]) -> Any:
    """The same tokenizer in the tokenizers library. transformers' own wrapper garbles bytes."""
    proto = ModelProto.FromString(model)
    trainer, spec, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    scores = {piece.piece: piece.score for piece in pieces}
    if trainer.model_type == trainer.UNIGRAM:
        kind: Any = models.Unigram([*scores.items()], trainer.unk_id, trainer.byte_fallback)
    elif trainer.model_type == trainer.BPE:
        vocab = {piece: index for index, piece in enumerate(scores)}
        unknown = {"unk_token": pieces[trainer.unk_id].piece, "fuse_unk": True}
        merges = generate_merges(vocab, scores)
        kind = models.BPE(vocab, merges, byte_fallback=trainer.byte_fallback, **unknown)
    else:
        raise UsageError(
            "--format hf converts SentencePiece models of the types unigram and bpe, and "
            "data.tokenizer has another. Use --format safetensors."
        )
    inner = tokenizers.Tokenizer(kind)
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    steps += [normalizers.Prepend(" ")] * spec.add_dummy_prefix
    inner.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1, 0)] * spec.add_dummy_prefix)
    own = [x.piece for x in pieces if x.type == x.USER_DEFINED]
    inner.add_tokens([tokenizers.AddedToken(piece, normalized=False) for piece in own])
    inner.add_special_tokens([*(x.piece for x in pieces if x.type == x.CONTROL), *added])
    return inner
