"""A run that commit 0a8e807 began continues on the tokens that it began with."""

import json
import shutil
from pathlib import Path

import pytest

from dragon_exp.cli import main
from tests.data.reading.samples import (
    LINES,
    PAIRS,
    STORY,
    corpora,
    llm_c,
    put,
    space_marker,
)
from tests.support import ROOT, Run

STORED = ROOT / "tests" / "stored" / "0a8e807-reading"


def test_a_stored_run_continues_and_a_new_one_reads_anew(command):
    shutil.copytree(STORED, ".", symlinks=True, dirs_exist_ok=True)
    run, start = Run("outputs/run"), ["-cn", "tiny", "run.root=outputs"]
    began_on = run.read("spec.json")["data"]
    assert main([*start, "data.reader_version=2"]) == 2
    assert main([*start, "trainer.stop_at=6"]) == 0
    assert main(start) == 0
    assert run.read("spec.json")["data"] == began_on
    rows = [json.loads(line) for line in Path("uninterrupted.jsonl").read_text().splitlines()]
    for key in ("train/loss", "val/loss"):
        expected = {row["step"]: row[key] for row in rows if key in row}
        assert run.series(key) == pytest.approx(expected, rel=1e-4) and 8 in expected
    assert command("eval", run.path)["val/loss"] == pytest.approx(expected[8], rel=1e-4)

    new = [*start, "trainer.max_steps=1"]
    assert main([*new, "run.name=old", "data.reader_version=1"]) == 0
    assert Run("outputs/old").read("spec.json")["data"] == began_on
    assert main([*new, "run.name=tuned", f"run.init_from={run.path}"]) == 0
    assert Run("outputs/tuned").read("spec.json")["data"]["train_tokens"] < began_on["train_tokens"]


ALPACA = [{"instruction": "Repeat.", "input": line, "output": line} for line in LINES]
# Files and keys. Today's rules give other tokens for each.
CASES = {
    "cut": ({"a.txt": " ".join(LINES * 45)}, {"tokenizer": "marker.json"}),
    "pairs": ({"a.jsonl": PAIRS}, {"tokenizer": "marker.json"}),
    "shards": ({"a_train.bin": llm_c(range(99)), "a_val.bin": llm_c(range(99, 199))}, {}),
    "splits": ({"train.txt": STORY, "test.txt": STORY[::-1]}, {}),
    "alpaca": ({"a.jsonl": ALPACA}, {"prompt_field": "instruction", "completion_field": "output"}),
    "csv": ({"a.csv": f"text\n{STORY}"}, {}),
    "lines": ({"a.txt": STORY}, {"path": None, "dataset": "data"}),
}
# The start of the digest that commit 0a8e807 wrote to the cache's meta.json.
DIGESTS = {
    "cut": "56ff2dfe43c6",
    "pairs": "ffcf95d253bf",
    "shards": "e46f7780b108",
    "splits": "8d6976d3f878",
    "alpaca": "cfc3770d7004",
    "csv": "001a300cc58c",
    "lines": "1c5707898822",
}


@pytest.mark.parametrize("case", CASES)
def test_version_1_gives_the_tokens_and_the_mask_of_that_commit(offline, case):
    files, keys = CASES[case]
    put("marker.json", space_marker().to_str())
    for name, content in files.items():
        put(f"data/{name}", content)
    old, new = (corpora(**{"path": "data"} | keys, reader_version=v)[0] for v in (1, 2))
    assert old.digest[:12] == DIGESTS[case] and new.digest != old.digest
