"""Text, JSON and CSV as people have them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragon_exp import UsageError
from dragon_exp.data.reading.formats import files
from tests.data.reading.samples import DOCUMENTS, LINES, STORY, corpora, ids, parquet, put, text_of

JOINED = "\n\n".join(LINES[:40])
JSON_LINES = "".join(json.dumps(record) + "\n" for record in DOCUMENTS)


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


ROWS = [("id", "text"), *enumerate(LINES[:40])]
FORMS = {
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "array.json": json.dumps(DOCUMENTS, indent=1),
    "one_line.json": json.dumps(DOCUMENTS),
    "strings.json": json.dumps(LINES[:40]),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in DOCUMENTS),
    "joined_by_cat.jsonl": "".join(f"\ufeff{line}\r\n\r\n" for line in JSON_LINES.splitlines()),
    "wrapped.json": json.dumps({"version": 1, "data": DOCUMENTS}),
    "columns.json": json.dumps({"text": LINES[:40], "id": [*range(40)]}),
    "pandas.json": json.dumps({"text": dict(enumerate(LINES[:40]))}),
    "a.jsonl.zst": zstd(JSON_LINES),
    "two_frames.jsonl.zstd": zstd(JSON_LINES[:99]) + zstd(JSON_LINES[99:]),
    "a.json.bz2": bz2.compress(json.dumps(DOCUMENTS).encode()),
    "a.txt.xz": lzma.compress(JOINED.encode()),
    "a.parquet": parquet(LINES[:40]),
    "a.csv": table(ROWS),
    "a.CSV.gz": gzip.compress(table(ROWS, quoting=csv.QUOTE_ALL).encode()),
    "excel.csv": "\ufeffsep=;\r\n" + table(ROWS, delimiter=";") + ";\r\n\r\n",
    "pipes.csv": table(ROWS, delimiter="|"),
    "a.tsv": table(ROWS, delimiter="\t"),
}


@pytest.mark.parametrize("block", [7, files.BLOCK])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_documents(monkeypatch, name, block):
    monkeypatch.setattr(files, "BLOCK", block)
    assert text_of(put(name, FORMS[name])) == JOINED and len(JOINED) == 1110


@pytest.mark.parametrize("name", ["array.json", "a.jsonl.zst", "a.csv", "a.tsv", "wrapped.json"])
def test_a_data_sets_folder_is_read_like_its_files(offline, name):
    put(f"set/{name}", FORMS[name])
    assert text_of(dataset="set") == JOINED
    assert text_of(dataset="set", dataset_max_rows=2) == "\n\n".join(LINES[:2])


def test_each_text_file_of_a_data_set_is_one_document(offline):
    parts = [LINES[first : first + 10] for first in (0, 10, 20)]
    texts = ["\n".join([*part[:5], "", *part[5:]]) + "\n" for part in parts]
    for name, text in zip("abc", texts, strict=True):
        put(f"set/{name}.txt", text)
    assert text_of(dataset="set") == text_of("set") == "\n\n".join(texts)
    assert len(ids(dataset="set")) == 810
    assert text_of(dataset="set", dataset_max_rows=12) == f"{texts[0]}\n\n{LINES[10]}\n"


CELLS = st.text(st.sampled_from('ab 0,;\t"\n\\é龍\u2028'), min_size=1).filter(str.strip)


@given(st.lists(CELLS, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.booleans())
def test_any_text_that_a_writer_quotes_is_kept(texts, delimiter, has_ids):
    rows = [(n, text)[not has_ids :] for n, text in [("id", "text"), *enumerate(texts)]]
    assert text_of(put("a.csv", table(rows, delimiter=delimiter))) == "\n\n".join(texts)
    assert text_of(put("a.json", json.dumps([{"text": t} for t in texts]))) == "\n\n".join(texts)


@pytest.mark.parametrize("key", ["path", "dataset"])
def test_cells_are_text_and_empty_rows_are_left_out(offline, said, key):
    put("empty/train.csv", table([ROWS[0], *((i, LINES[i] * (i != 3)) for i in range(20))]))
    text = text_of(**{key: "empty"})
    assert text == "\n\n".join(LINES[:3] + LINES[4:20]) and len(text) == 531
    assert said[-1].startswith("Records without text, left out: 1, first in")
    assert said[-1].endswith("train.csv, line 5.")

    sums = [(f"{i} plus 5 in three digits: ", f"{i + 5:03}") for i in range(20)]
    put("numeric/train.csv", table([("prompt", "completion"), *sums]))
    corpus, _ = corpora(**{key: "numeric"})
    assert (len(corpus), corpus.learned.sum()) == (628, 98)
    assert bytes(corpus.tokens[corpus.learned]).startswith(b"005\n\n006")

    put("latin/train.csv", "id;text\n1;état\n2;None\n3;NA\n".encode("cp1252"))
    assert text_of(**{key: "latin"}, encoding="cp1252", separator="|") == "état|None|NA"


@pytest.mark.parametrize(
    ("name", "content", "keys", "expected"),
    [
        ("a.csv", 'text\nHello, world\n"a, b"\n', {}, "Hello, world|a, b"),
        ("a.csv", 'text\n"Hello", she said\n', {"quoted": False}, '"Hello", she said'),
        ("a.csv", "id:text\n1:a,b\n", {"delimiter": ":"}, "a,b"),
        ("a.csv", "id\ttext\n1\ta,b\n", {"delimiter": "\\t"}, "a,b"),
        ("a.csv", "id, text\n1,a,\n2\n3,b", {}, "a|b"),
        ("a.csv", 'id, text\n1, a\n2, " b, c"\n', {}, "a| b, c"),
        ("a.csv", "Prompt,COMPLETION\na, b\n", {}, "a b"),
        ("a.csv", "Text,text\na,b\n", {}, "b"),
        ("a.csv", "text,prompt,completion\na,,\n,b,c\n", {}, "a|bc"),
        ("a.csv", "x,y\n1,2\n", {"format": "text"}, "x,y\n1,2\n"),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tb\n', {"quoted": False}, '"open|b'),
        ("a.txt", "id,body\n1,a\n", {"format": "csv", "text_field": "body"}, "a"),
        ("a.jsonl", '{"text": 1.50}\n{"text": null}\n{"text": 7}\n{"text": NaN}', {}, "1.50|7"),
        ("a.jsonl", '{"prompt": "a", "completion": true}', {}, "atrue"),
        ("a.jsonl", '{"prompt": "a", "completion": null}\n{"text": "b"}', {}, "b"),
    ],
)
def test_the_text_is_kept_as_written(name, content, keys, expected):
    assert text_of(put(name, content), separator="|", **keys) == expected


def test_a_table_without_the_fields_among_text_is_text(said):
    put("notes/a.txt", "a")
    put("notes/b.csv", "x,y")
    assert text_of("notes") == "a\n\nx,y" and said[-1].startswith("Tables without the fields")


@pytest.mark.parametrize(
    "keys", [{}, {"prompt_field": "instruction", "completion_field": "output"}]
)
def test_alpacas_input_is_part_of_the_masked_prompt(keys):
    records = [
        {"instruction": "Name the last word.", "input": line, "output": line.split()[-1]}
        if number % 4 < 3
        else {"instruction": "Name a bird.", "input": "", "output": "heron."}
        for number, line in enumerate(LINES[:20])
    ]
    corpus, _ = corpora(put("alpaca.jsonl", records), **keys)
    assert (len(corpus), corpus.learned.sum()) == (910 + 2 * (20 + 15), 169)  # and blank lines
    assert bytes(corpus.tokens).startswith(
        f"Name the last word.\n\n{LINES[0]}\n\nlantern.".encode()
    )
    assert bytes(corpus.tokens[corpus.learned]).decode().split() == [r["output"] for r in records]


def test_any_field_can_follow_the_prompt():
    file = put("dolly.jsonl", [{"instruction": "a", "context": "b", "response": "c"}])
    keys = {"prompt_field": "instruction", "completion_field": "response"}
    assert text_of(file, input_field="context", **keys) == "a\n\nb\n\nc"
    with pytest.raises(UsageError, match="line 1 has no field 'contxt'"):
        text_of(file, input_field="contxt", **keys)


def test_a_stray_character_does_not_stop_a_job(said):
    records = [{"text": line + " \ud83e" * (n == 2)} for n, line in enumerate(LINES[:20])]
    text = text_of(put("surrogate.jsonl", records))
    assert len(text.encode()) == 559 and text.split("\n\n")[2] == f"{LINES[2]} \ufffd"
    assert said[-1].startswith("Lone surrogates, replaced by U+FFFD: 1, first in")

    tokens = ids(put("nul.txt", f"{STORY[:100]}\0{STORY[100:]}"))
    assert (len(tokens), tokens[100]) == (1606, 0)

    file = put("bytes.txt", STORY.encode() + b"\xff" + STORY.encode() + b"\xe9")
    assert text_of(file) == f"{STORY}\ufffd{STORY}\ufffd"
    assert "replaced by U+FFFD: 2, first in" in said[-1] and said[-1].endswith("line 61.")


def test_a_run_says_once_what_was_replaced(lab, capsys):
    file = put("bytes.txt", STORY.encode() + b"\xff")
    for name in ("first", "cached"):
        lab.train(f"data.path={file}", "trainer.max_steps=1", name=name)
        assert "".join(capsys.readouterr()).count("replaced by U+FFFD: 1,") == 1


@pytest.mark.parametrize("name", ["a.CSV.gz", "a.jsonl.zst", "a.json.bz2", "a.txt.xz", "a.parquet"])
def test_a_missing_suffix_is_named(name):
    stem, _, suffix = name.rpartition(".")
    with pytest.raises(UsageError, match=f"Add .{suffix} to its name"):
        ids(put(stem, FORMS[name]))


BINARY = bytes(range(256)) * 8


@pytest.mark.parametrize(
    ("name", "content", "message", "advice"),
    [
        ("a.txt", "état ".encode("cp1252") * 9, "such as cp1252", {"encoding": "cp1252"}),
        ("a.txt", STORY.encode("utf-16"), r"data.encoding=utf-16\.", {"encoding": "utf-16"}),
        ("a.txt", STORY.encode("utf-16-be"), "=utf-16-be", {"encoding": "utf-16-be"}),
        ("a.dat", bytes([1, 0, 2, 0] * 99), "data.format=tokens", {"format": "tokens"}),
        ("a.csv", "x,y\n1,2\n", r"\['x', 'y'\]. Set data.text_field", {"text_field": "y"}),
        ("a.csv", "x:text\n1:2\n", "data.delimiter", {"delimiter": ":"}),
        ("a.csv", 'text\na\n"b\nc\n', "line 3 .* data.quoted=false", {"quoted": False}),
        ("a.json", "// notes", "line 1 .* data.format=text", {"format": "text"}),
        ("a.csv", "id,text\n1,Hello, world\n", "line 2 has 3 cells", None),
        ("a.csv", "text,text\na,b\n", "names the column 'text' twice", None),
        ("a.json", '[{"text": "a"},\n', "cut short", None),
        ("a.json", '[{"text": "a"}]\n[]', "line 2 follows the end of an array", None),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not a JSON object", None),
        ("a.jsonl", '{"text": ["a"]}', "line 1: 'text' must be text", None),
        ("a.jsonl.zst", zstd(JSON_LINES)[:-9], "Get the file again", None),
        ("a.txt.gz", STORY, "correct its suffix", None),
        ("a.zip", BINARY, "Unpack it", None),
        ("a.xlsx", BINARY, "Save the sheet as CSV", None),
        ("a.pdf", BINARY, "Save it as plain text", None),
        ("a.arrow", BINARY, "Give its folder as data.dataset", None),
        ("a.pkl", BINARY, "numpy.save", None),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusals_advice_leads_somewhere(name, content, message, advice):
    with pytest.raises(UsageError, match=message) as refusal:
        ids(put(name, content))
    assert ("data.encoding" in str(refusal.value)) == ("encoding" in (advice or {}))
    assert advice is None or ids(name, **advice)
