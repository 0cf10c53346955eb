"""Hugging Face data sets and Parquet files, from this disk. test_hub.py has the hub."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.corpus import open_corpus, open_split
from dragon_exp.data.reading.tokenizers import ByteTokenizer
from tests.support import ROOT, assert_identical

pytestmark = pytest.mark.usefixtures("offline")


def write(file, **columns):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), file, row_group_size=1000)
    return file


def read(folder, split="train", **keys):
    config = TextConfig(dataset=str(folder), separator="|", **keys)
    return open_split(split, config, ByteTokenizer())


@pytest.fixture
def shards(tmp_path):
    """As the hub lays a data set out."""
    folder = tmp_path / "my [data], é"
    write(folder / "data/train-00000-of-00002.parquet", text=["a", "", "龍"], id=[1, 2, 3])
    write(folder / "data/train-00001-of-00002.parquet", text=["b\n"], id=[4])
    write(folder / "data/validation-00000-of-00001.parquet", text=["held", "out"], id=[5, 6])
    return folder


def test_splits_are_read_in_order_and_cached_by_content(shards):
    assert bytes(read(shards).tokens).decode() == "a|龍|b\n"
    assert bytes(read(shards, "validation").tokens) == b"held|out"
    assert bytes(read(shards, dataset_max_rows=1).tokens) == b"a"
    shards = shards.rename(shards.with_name("moved"))
    assert read(shards).was_cached
    write(shards / "data/train-00001-of-00002.parquet", text=["c"], id=[4])
    assert bytes(read(shards).tokens).decode() == "a|龍|c"


def test_a_run_equals_the_run_on_the_same_json_lines(lab, shared_lab):
    records = [json.loads(line) for line in lab.pairs.read_text().splitlines()]
    columns = {"q": [r["prompt"] for r in records], "a": [r["completion"] for r in records]}
    file = write(lab.folder / "set" / "train.parquet", **columns)
    fields = ["data.prompt_field=q", "data.completion_field=a"]
    run = lab.train("data.path=null", f"data.dataset={file.parent}", *fields)
    assert_identical(run, shared_lab.reference())
    assert_identical(lab.train(f"data.path={file}", *fields, name="file"), run)


def test_a_validation_split(lab, shards, capsys):
    keys = ["data.path=null", f"data.dataset={shards}", "data.dataset_val_split=validation"]
    assert main(["prepare", "--json", *lab.overrides(*keys, "data.seq_len=2")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["train_tokens"] == len("a\n\n龍\n\nb\n".encode())
    assert report["val_tokens"] == len("held\n\nout")


def test_configurations_csv_and_saved_data_sets(tmp_path):
    import datasets

    write(tmp_path / "two/en.parquet", text=["one"])
    write(tmp_path / "two/fr.parquet", text=["un"])
    configs = "".join(f"- config_name: {c}\n  data_files: {c}.parquet\n" for c in ("en", "fr"))
    (tmp_path / "two/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert bytes(read(tmp_path / "two", dataset_config="fr").tokens) == b"un"
    assert bytes(read(tmp_path / "two", dataset_config="en").tokens) == b"one"
    with pytest.raises(UsageError, match=r"data.dataset_config.*en.*fr"):
        read(tmp_path / "two")

    (tmp_path / "csv").mkdir()
    (tmp_path / "csv/train.csv").write_text('id,body\n1,"x, y"\n2,z\n')
    assert bytes(read(tmp_path / "csv", text_field="body").tokens) == b"x, y|z"

    rows = datasets.Dataset.from_dict({"text": ["p", "q"]})
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(test=rows).save_to_disk(tmp_path / "dict")
    assert bytes(read(tmp_path / "one").tokens) == bytes(read(tmp_path / "dict", "test").tokens)
    assert bytes(read(tmp_path / "one").tokens) == b"p|q"


@given(st.lists(st.text(max_size=20), min_size=1, max_size=10))
def test_any_text_in_a_parquet_file_is_kept(tmp_path_factory, texts):
    file = write(tmp_path_factory.getbasetemp() / "any.parquet", text=texts)
    corpus = open_corpus([file], TextConfig(), ByteTokenizer())
    assert bytes(corpus.tokens).decode() == "\n\n".join(filter(None, texts))


STREAM = """
import sys, tracemalloc, datasets, pyarrow
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.corpus import open_split
from dragon_exp.data.reading.tokenizers import ByteTokenizer

def read(rows):
    config = TextConfig(dataset=sys.argv[1], dataset_max_rows=rows, cache_dir=sys.argv[2])
    return len(open_split("train", config, ByteTokenizer()))

read(1)
tracemalloc.start()
tokens = read(None)
read(2)
print(tokens, tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""


def test_rows_are_streamed_and_a_file_left_part_way_lets_the_process_exit(tmp_path):
    write(tmp_path / "set/train.parquet", text=[f"{row:1000}" for row in range(60_000)])
    command = [sys.executable, "-c", STREAM, tmp_path / "set", tmp_path / "cache"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "theirs")}
    out = subprocess.check_output(command, cwd=ROOT, env=env, text=True, timeout=300)
    tokens, peak = map(int, out.splitlines()[-1].split())
    assert tokens == 60_000 * 1002 - 2 and peak < 20e6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.dataset=set data.dataset_split=trian", r"no split trian. Did you mean train\?"),
        ("data.dataset=set data.text_field=body", r"row 1 has neither .* \['text', 'id'\]"),
        ("data.dataset=set data.dataset_config=x", "Cannot read data.dataset=.*set: .*'x'"),
        ("data.dataset=set data.dataset_revision=x", "Remove data.dataset_revision"),
        ("data.dataset=set/train.parquet", "is not a folder.* use data.path"),
        ("data.dataset=./nowhere", "is not a folder"),
        ("data.dataset=cut", "Cannot read .*cut/train.parquet"),
        ("data.path=cut/train.parquet", "Cannot read .*train.parquet"),
        ("data.path=.", "table.txt is plain text, among Parquet files"),
        ("data.dataset=set data.path=set", "data.path has no effect beside data.dataset"),
        ("data.dataset=set data.encoding=cp1252", "data.encoding has no effect"),
        ("data.dataset=set data.dataset_val_split=x data.val_fraction=0.5", "val_fraction has no"),
        ("data.dataset=set data.dataset_val_split=train", "the split that is trained on"),
        ("data.dataset_split=test", "data.dataset_split needs data.dataset"),
        ("data.path=table.txt data.text_field=body", "table.txt has no fields"),
    ],
)
def test_bad_input(lab, monkeypatch, overrides, message):
    monkeypatch.chdir(lab.folder)
    file = write(lab.folder / "set/train.parquet", text=["a", None], id=[1, 2])
    (lab.folder / "cut").mkdir()
    (lab.folder / "cut/train.parquet").write_bytes(file.read_bytes()[:-20])
    (lab.folder / "table.txt").write_text("id,body\n" + "1,some text\n" * 50)
    with pytest.raises(UsageError, match=message):
        lab.train("data.path=null", *overrides.split())
    assert not (lab.folder / "run").exists()


def test_without_the_extra_only_cached_tokens_are_read(shards, tmp_path, monkeypatch):
    cache = {"cache_dir": str(tmp_path / "cache")}
    tokens = bytes(read(shards, **cache).tokens)
    for module in ("datasets", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)  # makes its import fail
    assert bytes(read(shards, **cache).tokens) == tokens
    for source in (f"data.dataset={shards}", f"data.path={shards}"):
        config = dragon_exp.compose(
            [source, f"data.cache_dir={tmp_path / 'empty'}", f"run.root={tmp_path}"]
        )
        with pytest.raises(UsageError, match=r"pip install '\.\[datasets\]'"):
            dragon_exp.train(config)


def test_a_cache_inside_the_folder_is_no_part_of_the_data(shards, monkeypatch):
    monkeypatch.setattr("dragon_exp.data.reading.sources.LARGE", 0)  # so that hashes are noted too
    assert not read(shards, cache_dir=str(shards / "cache")).was_cached
    assert read(shards, cache_dir=str(shards / "cache")).was_cached
