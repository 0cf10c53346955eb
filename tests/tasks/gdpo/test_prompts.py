import gzip
import json

import pytest

from dragon_exp import UsageError
from dragon_exp.data.reading.tokenizers import ByteTokenizer
from dragon_exp.tasks.gdpo import prompts
from dragon_exp.tasks.gdpo.config import PromptsConfig
from dragon_exp.tasks.gdpo.prompts import PromptFiles
from dragon_exp.tasks.gdpo.rewards import exact_match, matching_characters

RECORDS = [{"prompt": f"é{n % 20}=", "completion": str(n), "tags": [n]} for n in range(40)]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(folder, content, name="my prompts.jsonl", seed=0, **keys):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return PromptFiles(PromptsConfig(path=str(folder / name), **keys), seed, ByteTokenizer())


def test_a_prompt_and_its_copies_are_on_one_side_for_any_seed(tmp_path):
    first, second = (read(tmp_path, CLEAN, seed=seed, val_fraction=0.25) for seed in (0, 1))
    held_out = [first.val_example(index).record for index in range(first.validation_rows)]
    assert held_out == [each.record for each in second.validation] and len(held_out) == 10
    epochs = [[files.train_example(draw).record for draw in range(30)] for files in (first, second)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert sorted([*epoch, *held_out], key=lambda record: record["tags"]) == RECORDS
        assert not {each["prompt"] for each in epoch} & {each["prompt"] for each in held_out}


def test_validation_files_in_the_training_folder_are_not_trained_on(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}')
    (tmp_path / "b.jsonl").write_text('{"prompt": "b"}\n' * 3)
    config = PromptsConfig(path=str(tmp_path), val_path=str(tmp_path / "b.jsonl"), val_prompts=2)
    files = PromptFiles(config, 0, ByteTokenizer())
    assert [[e.prompt for e in part] for part in (files.train, files.validation)] == [
        ["a"],
        ["b"] * 2,
    ]


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n\r\n").strip(), {}),
        ("".join(json.dumps(dict(reversed(each.items()))) + "\n" for each in RECORDS), {}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode()), {"name": "a.jsonl.gz"}),
        (json.dumps(RECORDS, indent=1), {"name": "a.json"}),
    ],
    ids=["windows", "other spelling", "utf-16", "gzip", "array"],
)
def test_a_file_saved_another_way_is_the_same_data(tmp_path, content, keys):
    assert read(tmp_path, content, **keys).fingerprint == read(tmp_path, CLEAN).fingerprint


def test_a_field_that_only_rewards_read_is_in_the_fingerprint(tmp_path):
    assert (
        read(tmp_path, CLEAN.replace("[7]", "[]")).fingerprint != read(tmp_path, CLEAN).fingerprint
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "has no records"),
        ('{"prompt": "a"}\n' * 2, "has one prompt"),
        (CLEAN + '{"question": "a"}', r"line 41 has no field 'prompt'.*\['question'\]"),
        (CLEAN + '{"prompt": ""}', "line 41 has an empty prompt"),
        (CLEAN + '{"prompt": [{"role": "user"}]}', "line 41 .* must be Unicode text"),
        (CLEAN + '{"prompt": "\\ud800"}', "line 41 .* must be Unicode text"),
        (CLEAN + json.dumps({"prompt": "a" * 2049}), "raise data.max_prompt_tokens"),
        (CLEAN * 2, "line 51: prompts are held in memory"),
        (CLEAN + '"a"', "not a JSON object"),
        (json.dumps(RECORDS)[:-1], "ends inside its array"),
        (CLEAN.encode("cp1252"), "Set data.encoding"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(prompts, "MAX_RECORDS", 50)
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


def test_a_misspelt_completion_field_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"line 1 has no field 'anser'.*data.completion_field"):
        read(tmp_path, CLEAN, completion_field="anser")


def test_a_completion_that_no_answer_could_equal_is_noted(tmp_path):
    content = CLEAN + '{"prompt": "a", "completion": "two\\nlines"}'
    assert "line 41 has '\\n' inside" in read(tmp_path, content).lacks_completion
    assert read(tmp_path, content, stop="\\n\\n").lacks_completion is None


@pytest.mark.parametrize(
    ("answer", "hard", "easy"),
    [(" abcd ", 1, 1), ("abxd", 0, 0.75), ("ab", 0, 0.5), ("abcde", 0, 0.8), ("", 0, 0)],
)
def test_the_default_rewards_compare_with_the_completion(tmp_path, answer, hard, easy):
    content = '{"prompt": "a", "completion": "abcd"}\n{"prompt": "b", "completion": " abcd"}'
    files = read(tmp_path, content)
    for example in (files.train_example(0), files.val_example(0)):
        assert (exact_match(answer, example), matching_characters(answer, example)) == (hard, easy)
