"""data.isolate_documents: where documents start, in files that mark it with a special token."""

from collections.abc import Iterable, Iterator

import numpy as np

from dragon_exp.data.config import TextConfig, unescape
from dragon_exp.data.reading.formats.fields import Block
from dragon_exp.data.reading.tokenizers import Tokenizer


def split_at_separator(
    blocks: Iterable[Block], config: TextConfig, tokenizer: Tokenizer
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
