"""Time the tokenizing of a JSON Lines file beside the tokenizers library's `encode_batch`.

python -m benchmarks.tokenizing FILE TOKENIZER

Our time includes reading the file and writing the cache. The library gets its texts in memory.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers

from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.corpus import open_corpus
from dragon_exp.data.reading.tokenizers import load_tokenizer

BATCH = 1000  # documents


def row(name: str, count_tokens: Callable[[], int]) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    tokens = count_tokens()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"| {name} | {tokens:,} tokens | {wall:.1f} s | {cpu:.1f} s of CPU |"


def rows(file: Path, name: str) -> list[str]:
    ours = load_tokenizer(name)
    theirs = tokenizers.Tokenizer.from_str(ours.definition)
    with file.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]

    def library() -> int:
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        encoded = (theirs.encode_batch(batch, add_special_tokens=False) for batch in batches)
        return sum(len(encoding.ids) for batch in encoded for encoding in batch)

    with tempfile.TemporaryDirectory() as cache:
        config = TextConfig(cache_dir=cache, separator="")
        return [
            row("dragon_exp", lambda: len(open_corpus([file], config, ours))),
            row("encode_batch", library),
        ]


if __name__ == "__main__":
    print(*rows(Path(sys.argv[1]), sys.argv[2]), sep="\n")
