"""Which files are found, and that held-out ones are never trained on."""

import os
from pathlib import Path

import pytest

from dragon_exp import UsageError
from tests.data.reading.samples import STORY, corpora, put, text_of


def put_named(names):
    """Files under data/ whose text is their own name."""
    for name in names.split():
        put(f"data/{name}", [{"text": name}] if name.endswith(".jsonl") else name)


def names_in(path="data", **keys):
    parts = corpora(path, separator=" ", **keys)
    return [bytes(part.tokens).decode() if part else "" for part in parts]


@pytest.mark.parametrize(
    ("train", "val", "left_out"),
    [
        ("train.txt", "val.txt", "test.txt"),
        ("train.jsonl", "dev.jsonl", "test.jsonl README.md prepare.py"),
        ("train/a.txt train/b.txt", "validation/a.txt", "test/a.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("ptb.train", "ptb.valid", "ptb.test"),
        ("c4-train.00000-of-01024.jsonl", "c4-validation.00000-of-00008.jsonl", ""),
        ("TinyStoriesV2-GPT4-train.txt", "TinyStoriesV2-GPT4-valid.txt", ""),
        ("00.jsonl 01.jsonl", "val.jsonl", "test.jsonl"),
        ("trainSet.txt", "held-out.txt", "testset.txt"),
        ("en/train_sft.jsonl fr/train_sft.jsonl", "", "en/test_sft.jsonl fr/test_sft.jsonl"),
        ("split=train/part-0.jsonl", "split=eval/part-0.jsonl", ""),
        ("train.txt", "valid.txt", "dev.txt"),
        ("story.txt", "", "story_test.txt"),
        # These name no split.
        ("contest.txt interval.txt turing_test.txt", "", ""),
        ("eval.py model.py test_model.py train.py", "", ""),
        ("test_1.txt test_2.txt", "", ""),
    ],
)
def test_a_name_gives_the_split(said, train, val, left_out):
    put_named(f"{train} {val} {left_out}")
    assert names_in() == [train, val]
    assert any("left out" in message for message in said) == bool(left_out)


def test_keys_choose_other_splits():
    put_named("test.txt train.txt val.txt")
    assert names_in(splits_by_name=False) == ["test.txt train.txt val.txt", ""]
    assert names_in("data/*.txt") == names_in(val_path="data") == ["train.txt", "val.txt"]
    assert names_in(val_path="data/test.txt") == ["train.txt", "test.txt"]
    assert names_in(val_fraction=0.5) == ["train.txt", ""]
    assert names_in("data/test.txt") == ["test.txt", ""]
    with pytest.raises(UsageError, match="only files that are named as held out"):
        names_in("data/[tv][ea]*")


def test_a_data_sets_folder_keeps_its_splits_apart(offline):
    put_named("trainSet.jsonl heldout.jsonl other.jsonl")
    assert names_in(None, dataset="data") == ["other.jsonl trainSet.jsonl", ""]
    keys = {"dataset": "data", "val_path": "data/other.jsonl"}
    assert names_in(None, **keys) == ["trainSet.jsonl", "other.jsonl"]
    put("notes/a.py", "a")
    with pytest.raises(UsageError, match=r"give it as data\.path"):
        text_of(dataset="notes")


def test_the_validation_text_is_not_trained_on_under_any_name(said):
    put_named("a.txt b.txt")
    Path("link.txt").symlink_to("data/a.txt")
    for val_path in ("data/a.txt", "link.txt", put("copy.txt", "a.txt")):
        assert names_in(val_path=val_path) == ["b.txt", "a.txt"]
        with pytest.raises(UsageError, match="Every file to train on is also held out"):
            names_in("data/a.txt", val_path=val_path)
    assert any(message.startswith("The same as a validation file") for message in said)
    with pytest.raises(UsageError, match="Every file to train on is also held out"):
        names_in(val_path="data")


def test_links_give_each_file_once():
    put_named("a.txt sub/b.txt")
    put("elsewhere/c.txt", "c.txt")
    links = {"sub/back": "..", "up": "..", "again": "sub", "z.txt": "a.txt", "far": "../elsewhere"}
    for link, target in (links | {"broken": "nowhere", "loop": "loop"}).items():
        Path("data", link).symlink_to(target)
    assert names_in() == names_in("data/**/*.txt") == ["a.txt c.txt sub/b.txt", ""]


def test_a_run_does_not_read_its_own_outputs_or_cache(lab):
    put("story.txt", STORY)
    keys = ["data.path=.", "run.root=outputs", "data.cache_dir=cache", "trainer.max_steps=1"]
    for name in ("first", "second"):
        data = lab.train(*keys, name=name).read("spec.json")["data"]
        assert data["train_tokens"] + data["val_tokens"] == len(STORY)
    assert text_of("**/*", cache_dir="cache") == STORY
    with pytest.raises(UsageError, match="would read its own files"):
        lab.train("data.path=.", "run.dir=.", "run.name=null")


def test_a_pipe_is_refused_without_waiting_for_it():
    os.mkfifo("pipe")
    put("a.txt", "a")
    assert text_of(".") == "a"
    with pytest.raises(UsageError, match="is a pipe"):
        text_of("pipe")
