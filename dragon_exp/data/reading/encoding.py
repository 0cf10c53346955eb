"""Tokenize a stream of documents on all cores, in flat memory.

A document gets the tokens of its whole text. A long one is cut into chunks where the tokenizer
shows that a cut changes nothing. Each chunk starts with the end of the chunk before it, and those
tokens are dropped, so that whatever a tokenizer does at the start of a text is dropped too.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from dragon_exp.data.chat.conversations import Conversation
from dragon_exp.data.chat.template import compiled
from dragon_exp.data.reading.formats.fields import Block, Document, Piece
from dragon_exp.data.reading.tokenizers import Span, Tokenizer, cores
from dragon_exp.errors import UsageError

CHUNK = 2**16  # characters
CONTEXT = 256  # characters on each side of a cut that the tokenizer is shown
MAX_UNCUT = 2**22  # characters
_WORD_END = re.compile(r"\S\s")
_IN_FLIGHT = 2  # batches; the cores work on one while Python unpacks another


class Chunk(NamedTuple):
    text: str
    masked: Sequence[Span] = ()  # the characters that the loss does not count
    context_tokens: int = 0  # at its start, which the chunk before it has too
    is_first: bool = False  # of its document


def encode_documents(
    documents: Iterable[Document], separator: str, tokenizer: Tokenizer
) -> Iterator[Block]:
    """The documents' tokens, with the separator's between each two texts."""
    return encode_chunks(_joined(documents, separator, tokenizer), tokenizer)


def _joined(
    documents: Iterable[Document], separator: str, tokenizer: Tokenizer
) -> Iterator[Chunk | Block]:
    learned = Block(np.array(tokenizer.encode_continuation(separator), np.uint32))
    masked = Block(learned.tokens, np.zeros(len(learned.tokens), bool))  # after a conversation
    between: Block | None = None
    for document in documents:
        if isinstance(document, Block):  # it has the separators that its maker wanted
            yield document._replace(starts=[0] if len(document.tokens) else [])
            continue
        after = learned
        if isinstance(document, Conversation):
            after = masked
            document = starmap(Piece, document.pieces(compiled(tokenizer.chat_template)))
        for index, chunk in enumerate(_chunks(document, tokenizer)):
            if between and index == 0:
                yield between
            between = after
            yield Chunk(*chunk[:3], index == 0)


def _chunks(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Chunk]:
    text, masked, context_tokens, cut_after = "", list[Span](), 0, CHUNK
    for whole, learned in pieces:
        for start in range(0, len(whole), CHUNK):
            first, text = len(text), text + whole[start : start + CHUNK]
            if not learned:
                follows = masked and masked[-1][1] == first
                masked.append((masked.pop()[0] if follows else first, len(text)))
            while len(text) > cut_after + 3 * CONTEXT:
                if found := _find_cut(text, cut_after + CONTEXT, tokenizer):
                    yield Chunk(text[: found[0]], tuple(masked), context_tokens)
                    kept, context_tokens, cut_after = found[0] - CONTEXT, found[1], CHUNK
                    text = text[kept:]
                    masked = [(max(0, a - kept), b - kept) for a, b in masked if b > kept]
                elif (cut_after := cut_after + CHUNK) > MAX_UNCUT:
                    raise UsageError(
                        f"A document has over {MAX_UNCUT:,} characters in a row that the tokenizer "
                        f"reads as one word, such as {text[-40:]!r}. Remove or break up that text."
                    )
    if text:
        yield Chunk(text, masked, context_tokens)


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place soon after `start` to cut at, and the tokens in the `CONTEXT` before that place."""
    word_ends = [each.start() + 1 for each in _WORD_END.finditer(text, start, start + CONTEXT)]
    for cut in [*word_ends[:8], *range(start, start + min(32, CONTEXT))]:
        before, after = text[cut - CONTEXT : cut], text[cut : cut + CONTEXT]
        tokens = tokenizer.encode(before)
        if tokenizer.encode(before + after)[: len(tokens)] != tokens:
            continue
        # In a run such as "aaaa" or "1234", the tokens depend on where the run began.
        shifted = tokenizer.encode(before[1:])
        if shifted[-1:] == tokens[-1:]:
            return cut, len(tokens)
    return None


def encode_chunks(chunks: Iterable[Chunk | Block], tokenizer: Tokenizer) -> Iterator[Block]:
    """Tokenize batches in threads, while this thread reads on. A `Block` passes through."""
    with ThreadPoolExecutor(_IN_FLIGHT) as threads:
        waiting = deque[Future[Block]]()
        for batch in _batches(chunks):
            waiting.append(threads.submit(_encode, batch, tokenizer))
            if len(waiting) > _IN_FLIGHT:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _batches(chunks: Iterable[Chunk | Block]) -> Iterator[list[Chunk | Block]]:
    batch, size, full = list[Chunk | Block](), 0, 4 * CHUNK * cores()
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk[0]) + 32  # a short chunk costs memory too
        if size >= full:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: Sequence[Chunk | Block], tokenizer: Tokenizer) -> Block:
    chunks = [each for each in batch if isinstance(each, Chunk)]
    plain = iter(tokenizer.encode([chunk.text for chunk in chunks if not chunk.masked]))
    with_masks = iter(tokenizer.encode_spans([chunk[:2] for chunk in chunks if chunk.masked]))
    parts, masks, length = [], list[tuple[int, int, Any]](), 0
    starts = list[int]()
    for each in batch:
        if isinstance(each, Block):
            tokens = each.tokens
            starts += [length + start for start in each.starts]
            if each.learned is not None:
                masks.append((length, length + len(tokens), each.learned))
        else:
            tokens, spans = next(with_masks) if each.masked else (next(plain), ())
            skip, shift = each.context_tokens, length - each.context_tokens
            tokens = tokens[skip:] if skip else tokens
            masks += [(shift + max(a, skip), shift + b, False) for a, b in spans if b > skip]
            if each.is_first and len(tokens):
                starts.append(length)
        parts.append(tokens)
        length += len(tokens)
    learned = np.ones(length, bool) if masks else None
    for start, end, values in masks:
        learned[start:end] = values  # type: ignore[index]
    return Block(np.concatenate(parts), learned, starts)
