"""Files or a data set's split as a stream of blocks of tokens."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dragon_exp.data.chat.conversations import Conversation
from dragon_exp.data.config import TextConfig, unescape
from dragon_exp.data.reading.encoding import encode_documents
from dragon_exp.data.reading.formats.documents import file_documents, formats_of, split_documents
from dragon_exp.data.reading.formats.fields import Block, Document
from dragon_exp.data.reading.formats.token_files import refuse_foreign_tokens, stored_tokens
from dragon_exp.data.reading.report import Report
from dragon_exp.data.reading.splits import dataset_files
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.errors import UsageError

_NO_TEMPLATE = "Conversations in the plain template, as no other is set (data.chat_template)"


def file_blocks(
    files: Sequence[Path], config: TextConfig, tokenizer: Tokenizer, report: Report
) -> Generator[Block, None, None]:
    formats = formats_of(files, config)
    first = dict(zip(formats[::-1], files[::-1], strict=True))  # the first file of each format
    if "tokens" in first and len(first) > 1:
        raise UsageError(
            f"{first['tokens']} holds tokens, among files of text. Use a glob for one kind."
        )
    if {"parquet", "text"} <= first.keys():  # a data set's README, most likely
        raise UsageError(
            f"{first['text']} is plain text, among Parquet files. Use a glob for one kind, or give "
            "a data set's folder as data.dataset, which also keeps its splits apart."
        )
    if "tokens" in first:
        blocks: Iterator[Block] = (
            block for file in files for block in stored_tokens(file, config, tokenizer, report)
        )
    else:
        blocks = _encoded(file_documents(files, formats, config, report), config, tokenizer, report)
    if config.isolate_documents and first.keys() <= {"tokens", "text"}:
        blocks = _split_at_separator(blocks, config, tokenizer)
    yield from blocks


def split_blocks(
    split: str, config: TextConfig, tokenizer: Tokenizer, report: Report
) -> Generator[Block, None, None]:
    documents = split_documents(split, config, report, partial(dataset_files, split, config))
    yield from _encoded(documents, config, tokenizer, report)


def _encoded(
    documents: Iterator[Document], config: TextConfig, tokenizer: Tokenizer, report: Report
) -> Iterator[Block]:
    def checked(document: Document) -> Document:
        if isinstance(document, Block):
            refuse_foreign_tokens(document.tokens, "The field input_ids", config, tokenizer)
        elif isinstance(document, Conversation) and tokenizer.chat_template is None:
            report.count(_NO_TEMPLATE, document.where)
        return document

    return encode_documents(map(checked, documents), unescape(config.separator), tokenizer)


def _split_at_separator(
    blocks: Iterator[Block], config: TextConfig, tokenizer: Tokenizer
) -> Iterator[Block]:
    """If data.separator is one special token, a document also starts after each such token."""
    separator = tokenizer.encode_continuation(unescape(config.separator))
    if len(separator) != 1 or tokenizer.count_bytes(np.array(separator)):
        yield from blocks
        return
    has_ended = False
    for block in (block for block in blocks if len(block.tokens)):
        ends = block.tokens == separator[0]
        follows, has_ended = np.flatnonzero(np.append(has_ended, ends[:-1])), ends[-1]
        yield block._replace(starts=[*block.starts, *follows.tolist()])
