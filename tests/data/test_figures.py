"""Logged figures count only what they say: bytes of text, and steps that have targets."""

import json
import math

import pytest
import tokenizers

from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.tokenizers import ByteTokenizer
from dragon_exp.data.text import TextDataset

END = "<|endoftext|>"
DOCUMENTS = [f"the dragon hatches {number} neurons, état" for number in range(20)]


@pytest.mark.parametrize(
    ("tokenizer", "separator", "bytes_between"),
    [("special", END, 0), ("spelled", END, 0), ("bytes", END, 0), ("bytes", "\\n\\n", 2)],
)
def test_bits_per_byte_counts_only_text(lab, command, tokenizer, separator, bytes_between):
    file, first = lab.folder / "documents.jsonl", 1
    file.write_text("\n".join(json.dumps({"text": text}) for text in DOCUMENTS))
    if tokenizer != "bytes":
        made, special = tokenizers.ByteLevelBPETokenizer(), [END] * (tokenizer == "special")
        made.train_from_iterator(DOCUMENTS, 300, show_progress=False, special_tokens=special)
        made.save(tokenizer := str(lab.folder / "tokenizer.json"))
        first = len("the")
    keys = [f"data.path={file}", f"data.tokenizer={tokenizer}", f"data.separator={separator}"]
    run = lab.train(*keys, "trainer.max_steps=1", "data.val_max_tokens=9999")
    report = command("eval", run.path, "--data", file)
    size = len("".join(DOCUMENTS).encode()) - first + 19 * bytes_between
    bits = report["val/loss"] * report["targets"] / math.log(2)
    assert report["val/bits_per_byte"] == pytest.approx(bits / size)


def test_a_step_without_targets_logs_no_loss(lab):
    file = lab.folder / "long_prompts.jsonl"
    file.write_text((json.dumps({"prompt": "why " * 20, "completion": "yes"}) + "\n") * 20)
    run = lab.train(f"data.path={file}", "data.batch_size=2")
    text = TextDataset(TextConfig(path=str(file), seq_len=16, batch_size=2), 0, ByteTokenizer())
    learning = [k + 1 for k in range(12) if (text.batch(k, range(2))["targets"] >= 0).any()]
    assert 0 < len(learning) < 10
    assert list(run.series("train/loss")) == learning and min(run.series("train/loss").values()) > 1
    assert len(run.series("train/lr")) == 12
    assert (run.path / "train.log").read_text().count("Such steps log no loss") == 1
